"""The `local` target: processes on this machine, on loopback, without root."""

import re
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NoReturn

from offpath import apps, installation
from offpath.base import machine, traces
from offpath.base.errors import OffpathError
from offpath.base.processes import Processes
from offpath.targets.target import Place, Reply, Service, Target

LOOPBACK = "127.0.0.1"


def _check(place: Place | None) -> None:
    """This machine is every worker's host."""
    if place and place.side == "dpu":
        raise OffpathError("the local target has no DPU; use --target vm")


class Local(Target):
    name = "local"
    fidelity = "software"
    fabric = "soft"
    has_dpu = False

    def __init__(self, logs: Path) -> None:
        super().__init__(logs)
        self.machines.add(self.name)
        self._cleanup = ExitStack()
        scratch = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offpath-run-"))
        # In groups of their own they are spared Ctrl-C, and then stopped in order.
        self._processes = Processes(Path(scratch), logs, self._environment, process_group=0)
        self._cleanup.enter_context(closing(self._processes))

    def _environment(self) -> dict[str, str]:
        return installation.users_environment() if self.is_users else installation.environment()

    def close(self) -> None:
        self._cleanup.close()

    @classmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        apps.become_supervisor(file, listen)

    @classmethod
    def machine(cls) -> dict[str, Any]:
        return machine.describe()

    def has(self, program: str) -> bool:
        return self._processes.has(program)

    def reserve_address(self, place: Place | None = None) -> str:
        _check(place)
        # Bound but not listening, it keeps the kernel from handing the port out, yet lets a
        # server that also sets SO_REUSEADDR take it.
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        return f"{LOOPBACK}:{holder.getsockname()[1]}"

    def write(self, name: str, text: str) -> str:
        return self._processes.write(name, text)

    @property
    def own_folder(self) -> str:
        return str(self._processes.scratch)

    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        _check(place)
        return self._processes.start(name, command, listens_on)

    def run(
        self,
        command: Sequence[str],
        interrupt_after: float | None = None,
        place: Place | None = None,
    ) -> str:
        _check(place)
        return self._processes.run(command, interrupt_after)

    def deploy(self, name: str, manifest: apps.Manifest, listen: str | None = None) -> Service:
        file = self.write(f"{name}.toml", apps.as_toml(self._with_settings(manifest)))
        options = ["--listen", listen or f"{LOOPBACK}:0", *apps.announcing(name)]
        supervisor = self.start(name, ["offpathd", "up", file, *options])
        self.await_output(name, r"offpath: (serving|running)")
        status = apps.status(self._processes.state(name))
        pids = {"supervisor": [supervisor]}
        for process in filter(lambda process: process["pid"], status["processes"]):
            pids.setdefault(process["role"], []).append(process["pid"])
        return Service(status["url"] or "", pids, status["metrics"])

    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        apps.set_weight(tenant, weight, self._processes.state(name))

    def traces(self, name: str) -> list[traces.Trace]:
        return traces.assemble(apps.by_machine("traces", state=self._processes.state(name)))

    def await_output(self, name: str, pattern: str) -> str:
        def search() -> re.Match[str] | None:
            return re.search(pattern, self._processes.log(name).read_text(errors="replace"))

        return self._processes.await_(name, f"print {pattern!r}", search)[1]

    def stop(self, name: str) -> None:
        self._processes.stop(name)

    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        return Reply(*machine.fetch(url, headers, form))

    def cpu_seconds(self, pids: Sequence[int]) -> float:
        if (seconds := machine.cpu_seconds(pids)) is None:
            raise OffpathError(f"a measured process has died; see {self.logs}")
        return seconds
