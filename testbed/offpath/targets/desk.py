"""How `offpath status`, `weight` and `reload` reach an `offpath up` with other machines."""

import fcntl
import json
import os
import select
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offpath.errors import OffpathError, UsageError
from offpath.targets.parts import ANSWER_S

if TYPE_CHECKING:
    from offpath.targets.spread import SpreadApp

SOCKET_FILE = "desk"
#: The one that `offpathd` takes, so that a state directory has one app on whichever target.
LOCK_FILE = "lock"
CURE = "set OFFPATH_STATE_DIR to another directory"
#: A client speaks as soon as it has connected.
CLIENT_S = 1.0


def state_directory() -> Path:
    """The same as `offpathd`'s."""
    if chosen := os.environ.get("OFFPATH_STATE_DIR"):
        return Path(chosen)
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    if runtime and Path(runtime).exists() and Path(runtime).stat().st_uid == os.geteuid():
        return Path(runtime, "offpath")
    return Path(os.environ.get("TMPDIR", "/tmp"), f"offpath-{os.geteuid()}")


@contextmanager
def _address() -> Iterator[str]:
    """A socket's path may be only 107 bytes long, and the state directory's may be longer."""
    folder = os.open(state_directory(), os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{SOCKET_FILE}"
    finally:
        os.close(folder)


def ask(*request: object) -> dict[str, Any] | None:
    """The app's status after `request`, or None if no app runs on other machines."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with _address() as address:
                connection.connect(address)
        except OSError:
            return None
        connection.settimeout(3 * ANSWER_S)
        try:
            connection.sendall(json.dumps(request).encode() + b"\n")
            with connection.makefile("rb") as replies:
                answer: dict[str, Any] = json.loads(replies.readline())
        except (OSError, ValueError) as error:
            raise OffpathError("`offpath up` does not answer; it may be stopping") from error
    if "error" in answer:
        raise (UsageError if answer["is_usage"] else OffpathError)(answer["error"])
    return answer


class Desk:
    """Holds the state directory."""

    def __init__(self, manifest: Path) -> None:
        self._manifest = manifest
        self._folder = folder = state_directory()
        with ExitStack() as cleanup:
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                # Its owner could plant links in it for us to write through.
                if folder.stat().st_uid not in {0, os.geteuid()}:
                    raise OffpathError(f"{folder} belongs to another user; {CURE}")
                lock = cleanup.enter_context((folder / LOCK_FILE).open("w"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                message = f"an app is already running in {folder}; stop it, or {CURE}"
                raise OffpathError(message) from None
            except OSError as error:
                message = f"cannot use the state directory {folder} ({CURE}): {error.strerror}"
                raise OffpathError(message) from error
            self._listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            cleanup.callback((folder / SOCKET_FILE).unlink, missing_ok=True)
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def open(self) -> None:
        (self._folder / SOCKET_FILE).unlink(missing_ok=True)
        with _address() as address:
            self._listener.bind(address)
        (self._folder / SOCKET_FILE).chmod(0o600)
        self._listener.listen()

    def answer(self, app: "SpreadApp", within: float) -> None:
        """Serves one request, if one comes in that many seconds."""
        if not select.select([self._listener], [], [], within)[0]:
            return
        with self._listener.accept()[0] as connection, suppress(OSError, ValueError):
            connection.settimeout(CLIENT_S)
            with connection.makefile("rb") as requests:
                request = json.loads(requests.readline())
            try:
                match request:
                    case ["weight", str(tenant), int(weight)]:
                        app.set_weight(tenant, weight)
                    case ["reload"]:
                        app.reload(self._manifest)
                answer = {"pid": os.getpid(), **app.status()}
            except OffpathError as error:
                answer = {"error": str(error), "is_usage": isinstance(error, UsageError)}
            connection.sendall(json.dumps(answer).encode() + b"\n")
