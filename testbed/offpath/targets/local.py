"""The `local` target: processes on this machine, on loopback, without root."""

import http.client
import os
import platform
import re
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit

from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.targets.target import Place, Reply, Service, Target

T = TypeVar("T")

LOOPBACK = "127.0.0.1"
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
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _check(place: Place | None) -> None:
    """This machine is every worker's host."""
    if place and place.side == "dpu":
        raise OffpathError("the local target has no DPU; use --target vm")


def _await_handler(process: "subprocess.Popen[Any]") -> None:
    """Until it catches SIGINT. On a busy machine, starting can take longer than a whole sample."""
    status, give_up = Path(f"/proc/{process.pid}/status"), time.monotonic() + GRACE_S
    while process.poll() is None and time.monotonic() < give_up:
        caught = status.read_text().partition("SigCgt:")[2].split()[0]
        if int(caught, 16) >> (signal.SIGINT - 1) & 1:
            return
        # Its output is kept meanwhile, so that it never blocks on a full pipe.
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=POLL_S / 10)


class Local(Target):
    name = "local"
    fidelity = "software"
    fabric = "soft"
    has_dpu = False

    def __init__(self, logs: Path) -> None:
        super().__init__(logs)
        self._cleanup = ExitStack()
        scratch = tempfile.TemporaryDirectory(prefix="offpath-run-")
        self._scratch = Path(self._cleanup.enter_context(scratch))
        self._processes: dict[str, subprocess.Popen[Any]] = {}

    def close(self) -> None:
        self._cleanup.close()

    @classmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        apps.become_supervisor(file, listen)

    @classmethod
    def machine(cls) -> dict[str, Any]:
        model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return {
            "cpu": model[1] if model else platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            "architecture": platform.machine(),
            "kernel": platform.release(),
        }

    def has(self, program: str) -> bool:
        return installation.which(program) is not None

    def reserve_address(self, place: Place | None = None) -> str:
        _check(place)
        # Bound but not listening, it keeps the kernel from handing the port out, yet lets a
        # server that also sets SO_REUSEADDR take it.
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        return f"{LOOPBACK}:{holder.getsockname()[1]}"

    def write(self, name: str, text: str) -> str:
        (self._scratch / name).write_text(text, encoding="utf-8")
        return str(self._scratch / name)

    def _spawn(self, command: Sequence[str], state: str, **streams: Any) -> "subprocess.Popen[Any]":
        for program in ("setpriv", command[0]):
            if not self.has(program):
                raise OffpathError(f"{program} is not installed; see `offpath doctor`")
        # It ends even if this process is killed outright.
        return subprocess.Popen(
            ["setpriv", "--pdeathsig", "TERM", "--", *command],
            env={**installation.environment(), "OFFPATH_STATE_DIR": str(self._scratch / state)},
            cwd=self._scratch,
            stdin=subprocess.DEVNULL,
            process_group=0,
            **streams,
        )

    def _log(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def _await(self, name: str, what: str, probe: Callable[[], T | None]) -> T:
        give_up = time.monotonic() + PATIENCE_S
        while True:
            has_ended = self._processes[name].poll() is not None
            if found := probe():
                return found
            if has_ended or time.monotonic() > give_up:
                tail = self._log(name).read_text(errors="replace")[-LOG_TAIL:].strip()
                how = "ended before it could" if has_ended else f"took over {PATIENCE_S:.0f} s to"
                raise OffpathError(f"{name} {how} {what}; its last output was:\n{tail}")
            time.sleep(POLL_S)

    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        _check(place)
        self.logs.mkdir(parents=True, exist_ok=True)
        with self._log(name).open("wb") as log:
            process = self._spawn(command, f"{name}.state", stdout=log, stderr=log)
        self._processes[name] = process
        self._cleanup.callback(_end, process)
        if listens_on:
            self._await(name, f"listen on {listens_on}", lambda: _accepts(listens_on))
        return process.pid

    def run(self, command: Sequence[str], interrupt_after: float | None = None) -> str:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
        with self._spawn(command, "state", **pipes) as process, ExitStack() as cleanup:
            cleanup.callback(_end, process)
            if interrupt_after:
                _await_handler(process)
            try:
                output: str = process.communicate(timeout=interrupt_after or PATIENCE_S)[0]
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT if interrupt_after else signal.SIGKILL)
                output = process.communicate(timeout=PATIENCE_S)[0]
        if process.returncode != 0:
            raise OffpathError(f"{command[0]} ended with {process.returncode}: {output.strip()}")
        return output

    def deploy(self, name: str, manifest: apps.Manifest, listen: str | None = None) -> Service:
        file = self.write(f"{name}.toml", apps.as_toml(manifest))
        options = ["--listen", listen or f"{LOOPBACK}:0", *apps.announcing(name)]
        supervisor = self.start(name, ["offpathd", "up", file, *options])
        self.await_output(name, r"offpath: (serving|running)")
        status = apps.status(self._scratch / f"{name}.state")
        pids = {"supervisor": [supervisor]}
        for process in filter(lambda process: process["pid"], status["processes"]):
            pids.setdefault(process["role"], []).append(process["pid"])
        return Service(status["url"] or "", pids, status["metrics"])

    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        apps.set_weight(tenant, weight, self._scratch / f"{name}.state")

    def await_output(self, name: str, pattern: str) -> str:
        def search() -> re.Match[str] | None:
            return re.search(pattern, self._log(name).read_text(errors="replace"))

        return self._await(name, f"print {pattern!r}", search)[1]

    def stop(self, name: str) -> None:
        _end(self._processes[name])

    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        host = urlsplit(url).netloc
        with closing(http.client.HTTPConnection(host, timeout=PATIENCE_S)) as connection:
            path = url.removeprefix(f"http://{host}")
            connection.request("GET" if form is None else "POST", path, form, dict(headers))
            response = connection.getresponse()
            return Reply(response.status, response.read())

    def cpu_seconds(self, pids: Sequence[int]) -> float:
        # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
        try:
            return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
        except OSError as error:
            raise OffpathError(f"a measured process has died; see {self.logs}") from error
