"""An app that this process has started on several machines, and `offpath up` for one."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from offpath.apps import Manifest
from offpath.base import parts
from offpath.base.errors import OffpathError
from offpath.base.traces import Trace, assemble
from offpath.targets.admin_socket import AdminSocket
from offpath.targets.jobs import Job, await_jobs
from offpath.targets.relay import Relay

READY = ("offpath: serving", "offpath: running")
#: How often the machines' output is passed on.
RELAY_S = 0.2


class SpreadApp(ABC):
    #: What a status calls the machine of a process.
    label: ClassVar[str]
    name: str
    url: str | None

    @property
    @abstractmethod
    def jobs(self) -> Sequence[Job]:
        """One `offpathd up` on each machine."""

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def reload(self, file: Path, functions: Sequence[str] = ()) -> None:
        """Changes to the routes of that manifest, or raises with the old ones in place."""

    @property
    def askers(self) -> dict[str, parts.Ask]:
        return {job.machine: job.ask for job in self.jobs}

    def await_ready(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        def is_ready() -> bool:
            meanwhile()
            return all(any(line in job.output() for line in READY) for job in self.jobs)

        await_jobs(self.name, self.jobs, "come up", is_ready)

    def status(self) -> dict[str, Any]:
        return parts.status(self.askers, self.label) | {"url": self.url}

    def traces(self) -> list[Trace]:
        return assemble(parts.gather(self.askers, "traces"))

    def relay(self, manifest: Manifest) -> Relay:
        is_traced = (manifest.get("gateway") or {}).get("trace")
        return Relay(self.name, self.askers, self.traces if is_traced else None)

    def set_weight(self, tenant: str, weight: int) -> None:
        parts.set_weight(self.askers, tenant, weight)

    def _pass_output_on(self) -> None:
        for job in self.jobs:
            for line in job.new_lines():
                # The addresses in a part's own announcement may be good only on its machine.
                if not line.startswith(READY):
                    print(f"[{job.machine}] {line}", file=sys.stderr, flush=True)

    def attend(self, admin: AdminSocket) -> None:
        """Starts it, passes its output on and answers for it, until a part ends."""
        self.start()
        self.await_ready(meanwhile=self._pass_output_on)
        admin.open()
        state = f"serving {self.url}" if self.url else "running; the app has no routes"
        print(f"offpath: {state}", flush=True)
        while True:
            admin.answer(self, within=RELAY_S)
            ended = [job.machine for job in self.jobs if job.poll() is not None]
            self._pass_output_on()
            if ended:
                raise OffpathError(f"the app's part on {ended[0]} has ended; its output is above")
