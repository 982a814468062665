"""One SSH connection to a machine, which carries every request to its executor."""

import base64
import inspect
import itertools
import json
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from offpath.base import errors, machine, processes
from offpath.base.errors import OffpathError
from offpath.base.ssh import Login, Unreachable
from offpath.targets import jobs
from offpath.targets.inventory import executor

PULSE_S = 1.0
#: As long as a part gives its functions, and a little more.
TIME_LIMIT_S = 150.0
CLOSE_S = 15.0
PIECE = 256 << 10
#: The executor's code arrives on the first line, so no machine has a copy that could be stale.
_LOADER = """\
import json, sys, types
for name, source in json.loads(sys.stdin.buffer.readline()).items():
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, name, "exec"), vars(module))
module.serve(sys.argv[1])
"""


def _sources() -> dict[str, str]:
    own = {
        module.__name__: inspect.getsource(module)
        for module in (errors, processes, machine, executor)
    }
    return {"offpath": "", "offpath.base": "", **own}


class Link:
    def __init__(self, login: Login, scratch: str) -> None:
        """The executor works in the new folder `scratch`."""
        self.name, self._login = login.machine.name, login
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._running: dict[str, Job] = {}
        self._sending, self._pulling = threading.Lock(), threading.Lock()
        self._has_ended = threading.Event()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        # Ctrl-C must not reach it, as it is needed for the way out. It ends when its input does.
        self._ssh = subprocess.Popen(
            login.as_root(
                ["env", *login.machine.assignments, "python3", "-I", "-c", _LOADER, scratch]
            ),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            start_new_session=True,
        )
        self._send(_sources())
        for task in (self._receive, self._pulse):
            threading.Thread(target=task, daemon=True).start()

    def _send(self, message: object) -> None:
        assert self._ssh.stdin
        # If it fails, the connection has ended, and `_receive` sees that too.
        with self._sending, suppress(OSError, ValueError):
            self._ssh.stdin.write(json.dumps(message).encode() + b"\n")
            self._ssh.stdin.flush()

    def _lost(self) -> Unreachable:
        self._complaints.seek(0)
        cause = self._login.explain(self._complaints.read().decode(errors="replace"))
        return Unreachable(f"lost the connection to {self._login}: {cause}")

    def _receive(self) -> None:
        assert self._ssh.stdout
        with self._ssh.stdout, self._complaints:
            for line in self._ssh.stdout:
                if line.startswith(b'{"number"') and line.endswith(b"\n"):
                    answer = json.loads(line)
                    self._waiting.pop(answer["number"]).set_result(answer)
            self._ssh.wait()
            self._loss = self._lost()
        self._has_ended.set()
        while self._waiting:
            self._waiting.popitem()[1].set_result(None)

    def _pulse(self) -> None:
        """Shows the executor that the runner lives, and brings the logs back as they grow."""
        while not self._has_ended.wait(PULSE_S):
            with suppress(OffpathError, OSError):
                self.pull()

    def call(self, method: str, *arguments: object, time_limit: float | None = None) -> Any:
        """Asks the executor. With no `time_limit`, it waits while the connection lasts."""
        number, future = next(self._numbers), Future[Any]()
        self._waiting[number] = future
        if self._has_ended.is_set():
            raise self._loss
        self._send([number, method, arguments])
        try:
            answer = future.result(time_limit)
        except TimeoutError:
            raise Unreachable(f"{self._login} does not answer") from None
        if answer is None:
            raise self._loss
        if "error" in answer:
            cause = answer["error"].replace("see `offpath doctor`", "run `offpath deploy`")
            raise OffpathError(f"on {self.name}: {cause}")
        return answer["result"]

    def upload(self, name: str, data: bytes) -> None:
        for start in range(0, len(data), PIECE):
            self.call("append", name, base64.b64encode(data[start : start + PIECE]).decode())

    def pull(self) -> None:
        with self._pulling:
            for name, (new, status) in self.call("news", list(self._running)).items():
                job = self._running[name]
                with job.log.open("ab") as log:
                    log.write(base64.b64decode(new))
                if status is not None:
                    job.status = status
                    del self._running[name]

    def start(
        self,
        command: Sequence[str],
        log: Path,
        listens_on: str | None = None,
        secret: str = "",
        is_root: bool = True,
    ) -> "Job":
        # An experiment may use a name again.
        job = Job(self, f"{log.stem}.{next(self._numbers)}", log)
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_bytes(b"")
        self._running[job.name] = job
        job.pid = self.call(
            "start" if is_root else "start_unprivileged", job.name, command, listens_on, secret
        )
        return job

    def close(self) -> None:
        """Returns once the executor has ended everything, if it can still be reached."""
        assert self._ssh.stdin
        with suppress(OSError):
            self._ssh.stdin.close()
        if not self._has_ended.wait(CLOSE_S):
            self.abandon()

    def abandon(self) -> None:
        """The executor will notice by itself."""
        self._ssh.terminate()


class Job(jobs.Job):
    def __init__(self, link: Link, name: str, log: Path) -> None:
        super().__init__(link.name, log, TIME_LIMIT_S)
        self._link, self.name = link, name
        self.pid = 0
        self.status: int | None = None

    def poll(self) -> int | None:
        if self.status is None:
            self._link.pull()
        return self.status

    def is_log_complete(self) -> bool:
        return self.status is not None

    def ask(self, arguments: Sequence[str]) -> tuple[int, str]:
        status, output = self._link.call("attempt", ["offpathd", *arguments], None, self.name)
        return status, output

    def stop(self, drain_s: float = 0) -> None:
        if drain_s:
            self._link.call("drain", self.name, drain_s)
        self._link.call("stop", self.name)
        while self.poll() is None:
            pass
