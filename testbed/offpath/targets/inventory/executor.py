"""Runs on each machine for one session, and ends all that it has started when the session does.

Requests and answers are lines of JSON on its standard streams. The session is over when its input
ends or falls silent, so a runner that is killed or cut off leaves nothing behind. Like `processes`,
it may use only the standard library of Python 3.10.
"""

import base64
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from offpath.base import machine
from offpath.base.processes import Processes

#: The runner speaks every second.
SILENCE_S = 20
#: Where `offpath deploy` puts our programs on Debian, and where Debian keeps nginx.
FOLDERS = ["/usr/lib/offpath", "/usr/sbin"]
MOST_NEWS = 1 << 20
#: That of `offpath.service`.
USER = "offpath"
UNPRIVILEGED = [
    "setpriv",
    f"--reuid={USER}",
    f"--regid={USER}",
    "--init-groups",
    "--pdeathsig=TERM",
]
#: By number, as the service and its drop-ins give them to the daemons. Functions give them up.
CAPABILITIES = {10: "net_bind_service", 12: "net_admin", 13: "net_raw", 14: "ipc_lock", 39: "bpf"}


def _environment() -> dict[str, str]:
    path = [FOLDERS[0], os.environ.get("PATH", os.defpath), *FOLDERS[1:]]
    return {**os.environ, "PATH": os.pathsep.join(path)}


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Executor(Processes):
    """A request names one of its methods."""

    describe = staticmethod(machine.describe)
    clock = staticmethod(time.time)
    cpu_use = staticmethod(machine.cpu_use)
    cpu_seconds = staticmethod(machine.cpu_seconds)

    def __init__(self, scratch: Path) -> None:
        super().__init__(scratch, scratch / "logs", _environment)
        self._sent: dict[str, int] = {}

    def fetch(self, url: str, headers: Mapping[str, str], form: str | None) -> tuple[int, str]:
        status, body = machine.fetch(url, headers, form)
        return status, _text(body)

    def start_unprivileged(
        self, name: str, command: Sequence[str], listens_on: str | None, secret: str
    ) -> int:
        for folder in self.state(name), (home := self.scratch / f"{name}.home"):
            folder.mkdir(mode=0o700)
            shutil.chown(folder, USER, USER)
        held = int(Path("/proc/self/status").read_text().partition("CapPrm:")[2].split()[0], 16)
        kept = "-all" + "".join(f",+{it}" for bit, it in CAPABILITIES.items() if held >> bit & 1)
        prefix = [*UNPRIVILEGED, f"--inh-caps={kept}", f"--ambient-caps={kept}"]
        # Root's own variables would lead to folders that are closed to that user.
        variables = ["env", "-u", "XDG_RUNTIME_DIR", f"HOME={home}", f"USER={USER}"]
        return self.start(name, [*prefix, *variables, *command], listens_on, secret)

    def drain(self, name: str, seconds: float) -> None:
        """Asks it to end, and gives it this long."""
        self.processes[name].terminate()
        with suppress(subprocess.TimeoutExpired):
            self.processes[name].wait(seconds)

    def append(self, name: str, data: str) -> None:
        with (self.scratch / name).open("ab") as file:
            file.write(base64.b64decode(data))

    def are_free(self, ports: Sequence[int]) -> bool:
        try:
            for port in ports:
                socket.create_server(("", port)).close()
        except OSError:
            return False
        return True

    def news(self, names: Sequence[str]) -> dict[str, tuple[str, int | None]]:
        """What these have printed since the last time, and the status of each that is done."""
        found = {}
        for name in filter(self.processes.__contains__, names):
            status = self.processes[name].poll()
            with self.log(name).open("rb") as log:
                log.seek(self._sent.get(name, 0))
                new = log.read(MOST_NEWS)
                self._sent[name] = log.tell()
            found[name] = _text(new), status if len(new) < MOST_NEWS else None
        return found


def _leave(*_: object) -> NoReturn:
    sys.exit()


def serve(scratch: str) -> NoReturn:
    endings = [signal.SIGALRM, signal.SIGHUP, signal.SIGINT, signal.SIGTERM]
    executor, lock = Executor(Path(scratch)), threading.Lock()
    # Its threads stay, as they must: a process is told to end when the one that started it does.
    threads = ThreadPoolExecutor(64)

    def answer(number: int, method: str, arguments: Sequence[Any]) -> None:
        try:
            reply = {"number": number, "result": getattr(executor, method)(*arguments)}
        except Exception as error:
            reply = {"number": number, "error": str(error) or repr(error)}
        with lock:
            # A login script may have printed half a line.
            print(f"\n{json.dumps(reply)}", flush=True)

    executor.scratch.mkdir(mode=0o700)
    try:
        # An app's part finds its files there by name. A mere client has no such user.
        with suppress(LookupError):
            shutil.chown(scratch, group=USER)
            executor.scratch.chmod(0o710)
        os.umask(0o022)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        for ending in endings:
            signal.signal(ending, _leave)
        signal.alarm(SILENCE_S)
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_S)
            threads.submit(answer, *json.loads(line))
    finally:
        for ending in endings:
            signal.signal(ending, lambda *_: None)
        threads.shutdown(wait=False, cancel_futures=True)
        executor.close()
        shutil.rmtree(scratch, ignore_errors=True)
        # A thread may be stuck writing to a connection that is lost.
        os._exit(0)
