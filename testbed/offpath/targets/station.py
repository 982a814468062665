"""Processes on one machine, which all end together.

The inventory target sends this file to each machine, so it may use only `offpath.errors` and the
standard library of Python 3.10.
"""

import http.client
import os
import platform
import re
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from offpath.errors import OffpathError

T = TypeVar("T")

PATIENCE_S = 60.0
GRACE_S = 5.0
POLL_S = 0.02
LOG_TAIL = 2000


def _end(process: "subprocess.Popen[Any]") -> None:
    process.terminate()
    try:
        process.wait(GRACE_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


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


def _await_handler(process: "subprocess.Popen[Any]") -> None:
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


def describe() -> dict[str, Any]:
    """This machine's hardware and kernel."""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "architecture": platform.machine(),
        "kernel": platform.release(),
    }


def fetch(url: str, headers: Mapping[str, str], form: str | None) -> tuple[int, bytes]:
    host = urlsplit(url).netloc
    with closing(http.client.HTTPConnection(host, timeout=PATIENCE_S)) as connection:
        path = url.removeprefix(f"http://{host}")
        connection.request("GET" if form is None else "POST", path, form, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def cpu_seconds(pids: Sequence[int]) -> float | None:
    """None if one of them has died."""
    # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
    with suppress(OSError):
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    return None


def cpu_use() -> dict[str, float]:
    """Counters in seconds, for telling what else has used this machine between two calls.

    `own` is this process and its descendants, and `others` is every other process that can be seen.
    Both include children that have ended. The kernel's threads work for either, and are in neither.
    """
    tick, kernel_thread = os.sysconf("SC_CLK_TCK"), 0x00200000
    parents, seconds = {}, {}
    for pid in (int(it.name) for it in Path("/proc").iterdir() if it.name.isdigit()):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if not int(fields[6]) & kernel_thread:
                parents[pid], seconds[pid] = int(fields[1]), sum(map(int, fields[11:15])) / tick

    def is_own(pid: int) -> bool:
        return pid == os.getpid() or (pid in parents and is_own(parents[pid]))

    own = sum(it for pid, it in seconds.items() if is_own(pid))
    whole, *rest = Path("/proc/stat").read_text().splitlines()
    user, nice, *_, steal = (int(it) / tick for it in whole.split()[1:9])
    return {
        "capacity": time.monotonic() * sum(line.startswith("cpu") for line in rest),
        "own": own,
        "others": sum(seconds.values()) - own,
        "user_mode": user + nice,
        "steal": steal,
    }


class Station:
    def __init__(
        self, scratch: Path, logs: Path, environment: Callable[[], dict[str, str]], **options: Any
    ) -> None:
        """Processes run in `scratch`, and the output of each goes to `NAME.log` in `logs`.

        `options` are for `Popen`.
        """
        self._options = {"stdin": subprocess.DEVNULL, **options}
        self.scratch, self._logs, self._environment = scratch, logs, environment
        self.processes: dict[str, subprocess.Popen[Any]] = {}
        self._spawned: list[subprocess.Popen[Any]] = []
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock, ExitStack() as cleanup:
            for process in self._spawned:
                cleanup.callback(_end, process)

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

    def _spawn(self, command: Sequence[str], name: str, **streams: Any) -> "subprocess.Popen[Any]":
        for program in ("setpriv", command[0]):
            if not self.has(program):
                raise OffpathError(f"{program} is not installed; see `offpath doctor`")
        with self._lock:
            # It ends even if this process is killed outright.
            process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "TERM", "--", *command],
                env={**self._environment(), "OFFPATH_STATE_DIR": str(self.state(name))},
                cwd=self.scratch,
                **self._options | streams,
            )
            self._spawned = [*(it for it in self._spawned if it.returncode is None), process]
        return process

    def await_(self, name: str, what: str, probe: Callable[[], T | None]) -> T:
        """Waits for `probe` to find something, for as long as the process `name` runs."""
        give_up = time.monotonic() + PATIENCE_S
        while True:
            has_ended = self.processes[name].poll() is not None
            if found := probe():
                return found
            if has_ended or time.monotonic() > give_up:
                tail = self.log(name).read_text(errors="replace")[-LOG_TAIL:].strip()
                how = "ended before it could" if has_ended else f"took over {PATIENCE_S:.0f} s to"
                raise OffpathError(f"{name} {how} {what}; its last output was:\n{tail}")
            time.sleep(POLL_S)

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
            cleanup.callback(_end, process)
            if interrupt_after:
                _await_handler(process)
            try:
                output: str = process.communicate(timeout=interrupt_after or PATIENCE_S)[0]
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT if interrupt_after else signal.SIGKILL)
                output = process.communicate(timeout=PATIENCE_S)[0]
        return process.returncode, output

    def run(self, command: Sequence[str], interrupt_after: float | None = None) -> str:
        status, output = self.attempt(command, interrupt_after)
        if status != 0:
            raise OffpathError(f"{command[0]} ended with {status}: {output.strip()}")
        return output

    def stop(self, name: str) -> None:
        _end(self.processes[name])
