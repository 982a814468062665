"""`offpath up --target vm`."""

import ipaddress
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from offpath import apps
from offpath.base.errors import OffpathError, UsageError
from offpath.targets.admin_socket import AdminSocket
from offpath.targets.local import LOOPBACK, Local
from offpath.targets.vm import placement
from offpath.targets.vm.cluster import Cluster
from offpath.targets.vm.deployment import Deployment


def _loopback(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise UsageError(f"cannot listen on {listen!r}; write it as HOST:PORT")
    host = LOOPBACK if host.lower() == "localhost" else host
    with suppress(ValueError):
        if ipaddress.IPv4Address(host).is_loopback:
            return host, int(port)
    raise UsageError(f"the vm target listens only on IPv4 loopback; use --listen {LOOPBACK}:{port}")


def _reserve(holder: socket.socket, address: tuple[str, int]) -> str:
    """Finds a port that is taken before any guest boots, and keeps a free one for QEMU."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        holder.bind(address)
    except OSError as error:
        where = "{}:{} (choose another with --listen)".format(*address)
        raise OffpathError(f"cannot listen on {where}: {error.strerror}") from error
    return "{}:{}".format(*holder.getsockname())


def serve(file: Path, listen: str | None) -> None:
    """Until SIGINT, SIGTERM or SIGHUP."""
    manifest = apps.check(file)
    address = _loopback(listen or manifest["gateway"]["listen"])
    shape = placement.shape(file, manifest, Local.machine()["memory_bytes"])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        admin = cleanup.enter_context(closing(AdminSocket(file)))
        holder = cleanup.enter_context(socket.socket())
        listen = _reserve(holder, address) if manifest["routes"] else ""
        logs = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offpath-logs-"))
        cluster = cleanup.enter_context(closing(Cluster(shape, Path(logs))))
        app = Deployment(cluster, "app", manifest, listen)
        print(f"offpath: booting {len(app.keys)} guests", file=sys.stderr, flush=True)
        try:
            app.attend(admin)
        except KeyboardInterrupt:
            # Functions get their SIGTERM. A guest that is still booting has none to wait for.
            if len(app.parts) == len(app.keys):
                app.stop()
