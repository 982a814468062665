"""`offpath up --target INVENTORY`."""

import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from offpath.base import archive
from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory, machines_in, place
from offpath.targets.admin_socket import AdminSocket
from offpath.targets.inventory.deployment import Deployment
from offpath.targets.inventory.session import Session

#: As `offpath.service` has it.
DRAIN_S = 90


def serve(inventory: Inventory, file: Path, listen: str | None) -> None:
    """Until SIGINT, SIGTERM or SIGHUP."""
    host, _, port = (listen or "").rpartition(":")
    if listen and not (host and port.isascii() and port.isdigit() and int(port) <= 65535):
        raise UsageError(f"cannot listen on {listen!r}; write it as HOST:PORT")
    machines = inventory.named(machines_in(place(file, inventory.file)))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        admin = cleanup.enter_context(closing(AdminSocket(file)))
        logs = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offpath-logs-"))
        session = cleanup.enter_context(closing(Session(inventory, machines, Path(logs))))
        session.warn_of_service()
        app = Deployment(session, "app", file, **({"listen": listen} if listen else {}))
        app.folders = {"app": archive.app(file, inventory.private_paths(), session.pythons)}
        cleanup.callback(app.stop, DRAIN_S)
        app.attend(admin)
