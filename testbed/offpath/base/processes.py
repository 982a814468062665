"""Child processes: starting, awaiting and ending them, singly or together.

The inventory target sends this file to each machine, so it may use only `errors` and the
standard library of Python 3.10.
"""

import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

from offpath.base.errors import OffpathError

T = TypeVar("T")

TIME_LIMIT_S = 60.0
GRACE_S = 5.0
POLL_S = 0.02
LOG_TAIL = 2000


Process = subprocess.Popen[Any]


def spawn(command: Sequence[str], death: str = "TERM", **options: Any) -> Process:
    """Starts a child, which gets the signal `death` even if this process is killed outright.

    `options` are for `Popen`.
    """
    for program in ("setpriv", command[0]):
        if not shutil.which(program, path=options["env"].get("PATH")):
            raise OffpathError(f"{program} is not installed; see `offpath doctor`")
    options = {"stdin": subprocess.DEVNULL, **options}
    return subprocess.Popen(["setpriv", "--pdeathsig", death, "--", *command], **options)


def end(process: Process, grace: float = GRACE_S) -> None:
    process.terminate()
    try:
        process.wait(grace)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def tail(log: Path) -> str:
    return log.read_text(errors="replace")[-LOG_TAIL:].strip() if log.exists() else ""


def await_that(
    probe: Callable[[], T | None],
    what: tuple[str, str],
    logs: Mapping[str, Path],
    ended: Callable[[], Collection[str]],
    time_limit: float = TIME_LIMIT_S,
) -> T:
    """Waits for `probe` to find something, for as long as no process has `ended`.

    `what` is who should do what. `logs` are by where each is, such as "" or " on host1", and
    `ended` gives those keys.
    """
    give_up = time.monotonic() + time_limit
    while True:
        dead = ended()
        if found := probe():
            return found
        if dead or time.monotonic() > give_up:
            how = "ended before it could" if dead else f"took over {time_limit:.0f} s to"
            tails = "\n".join(f"its last output{it}:\n{tail(logs[it])}" for it in dead or logs)
            raise OffpathError(f"{what[0]} {how} {what[1]}; {tails}")
        time.sleep(POLL_S)


def _accepts(address: str) -> bool:
    host, port = address.rsplit(":", 1)
    with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), GRACE_S):
        return True
    return False


def _link_target(link: Path) -> str | None:
    try:
        return str(link.readlink())
    except OSError:
        return None


def _await_handler(process: Process) -> None:
    """Until it catches SIGINT. On a busy machine, starting can take longer than a whole sample."""
    status, give_up = Path(f"/proc/{process.pid}/status"), time.monotonic() + GRACE_S
    program, shell = status.with_name("exe"), os.path.realpath("/bin/sh")
    while process.poll() is None and time.monotonic() < give_up:
        running = _link_target(program)
        caught = status.read_text().partition("SigCgt:")[2].split()[0]
        # The shell of a wrapper catches SIGINT too, until it becomes the program.
        is_the_program = running != shell and running == _link_target(program)
        if is_the_program and int(caught, 16) >> (signal.SIGINT - 1) & 1:
            return
        # Its output is kept meanwhile, so that it never blocks on a full pipe.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=POLL_S / 10)


class Processes:
    def __init__(
        self, scratch: Path, logs: Path, environment: Callable[[], dict[str, str]], **options: Any
    ) -> None:
        """Processes run in `scratch`, and the output of each goes to `NAME.log` in `logs`.

        `options` are for `Popen`.
        """
        self._options = options
        self.scratch, self._logs, self._environment = scratch, logs, environment
        self.processes: dict[str, Process] = {}
        self._spawned: list[Process] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock, ExitStack() as cleanup:
            for process in self._spawned:
                cleanup.callback(end, process)

    def has(self, program: str) -> bool:
        return shutil.which(program, path=self._environment()["PATH"]) is not None

    def write(self, name: str, text: str) -> str:
        (self.scratch / name).write_text(text, encoding="utf-8")
        return str(self.scratch / name)

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def state(self, name: str) -> Path:
        """The state directory of the process `name`."""
        return self.scratch / f"{name}.state"

    def _spawn(self, command: Sequence[str], name: str, **streams: Any) -> Process:
        env = {**self._environment(), "OFFPATH_STATE_DIR": str(self.state(name))}
        with self._lock:
            process = spawn(command, env=env, cwd=self.scratch, **self._options | streams)
            self._spawned = [*(it for it in self._spawned if it.returncode is None), process]
        return process

    def await_(self, name: str, what: str, probe: Callable[[], T | None]) -> T:
        """Waits for `probe` to find something, for as long as the process `name` runs."""
        process, logs = self.processes[name], {"": self.log(name)}
        return await_that(probe, (name, what), logs, lambda: [] if process.poll() is None else logs)

    def start(
        self, name: str, command: Sequence[str], listens_on: str | None = None, secret: str = ""
    ) -> int:
        """`secret` is its input, and must fit a pipe."""
        self._logs.mkdir(parents=True, exist_ok=True)
        with self.log(name).open("wb") as log:
            stdin = subprocess.PIPE if secret else subprocess.DEVNULL
            process = self._spawn(command, name, stdin=stdin, stdout=log, stderr=log)
        self.processes[name] = process
        if process.stdin:
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(secret.encode())
        if listens_on:
            self.await_(name, f"listen on {listens_on}", lambda: _accepts(listens_on))
        return process.pid

    def attempt(
        self, command: Sequence[str], interrupt_after: float | None = None, beside: str = ""
    ) -> tuple[int, str]:
        """Runs a command, with the state of the process `beside`. Returns its status and output."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with self._spawn(command, beside, **pipes) as process, ExitStack() as cleanup:
            cleanup.callback(end, process)
            if interrupt_after:
                _await_handler(process)
            try:
                output: str = process.communicate(timeout=interrupt_after or TIME_LIMIT_S)[0]
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT if interrupt_after else signal.SIGKILL)
                output = process.communicate(timeout=TIME_LIMIT_S)[0]
        return process.returncode, output

    def run(self, command: Sequence[str], interrupt_after: float | None = None) -> str:
        status, output = self.attempt(command, interrupt_after)
        if status != 0:
            raise OffpathError(f"{command[0]} ended with {status}: {output.strip()}")
        return output

    def stop(self, name: str) -> None:
        end(self.processes[name])
