"""The `vm` target as experiments see it. Clients, and whatever has no place, run outside it."""

import itertools
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from offpath import apps
from offpath.base import traces
from offpath.base.errors import OffpathError
from offpath.base.processes import tail
from offpath.targets.jobs import await_jobs, await_output
from offpath.targets.local import Local
from offpath.targets.target import PID_BITS, Place, Reply, Service, Target, own_pid
from offpath.targets.vm import accelerator, hardware, serve
from offpath.targets.vm.cluster import Cluster, Shape, fabric_address
from offpath.targets.vm.deployment import Deployment
from offpath.targets.vm.guest import Guest
from offpath.targets.vm.image import Image
from offpath.targets.vm.job import Job
from offpath.targets.vm.windows import RESERVED, SECTION

SHAPE = Shape(windows=[[SECTION - RESERVED] * 12] * 2, extra_memory_mib=1536)
TICKS_PER_SECOND = 100


class Vm(Target):
    name = "vm"
    fidelity = "emulated"
    fabric = "verbs"
    has_dpu = True
    workers = len(SHAPE.windows)
    own_folder = "/tmp"

    def __init__(self, logs: Path) -> None:
        super().__init__(logs)
        self.cluster = Cluster(SHAPE, logs)
        self.apps: dict[str, Deployment] = {}
        self._outside = Local(logs)
        self.machines |= self._outside.machines
        self._jobs: dict[str, Job] = {}
        self._numbered: list[Guest] = []
        self._runs = itertools.count()

    def close(self) -> None:
        try:
            self._outside.close()
        finally:
            self.cluster.close()

    @classmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        serve.serve(file, listen)
        sys.exit(0)

    @classmethod
    def machine(cls) -> dict[str, Any]:
        host, dpu = Image.find("amd64"), Image.find("arm64")
        version = subprocess.check_output([hardware.qemu("amd64"), "--version"], text=True)
        accel = accelerator.choose().upper()
        emulation = {
            "emulator": version.splitlines()[0],
            "hosts": f"x86-64 hosts under {accel}, 1 core, Linux {host.release}",
            "dpus": f"{hardware.DPU_CPU} DPUs under TCG, 1 core, Linux {dpu.release}",
            "rdma": f"Soft-RoCE on virtio-net, MTU {hardware.FABRIC_MTU}",
            "pcie": "shared memory in place of PCIe; descriptors by TCP on the fabric",
        }
        return {**Local.machine(), "emulation": emulation}

    def dpu_model(self) -> str:
        return "virtual"

    def remove_windows(self) -> None:
        """Leaves a host and its DPU no memory in common. Guests that have booted are ended."""
        self.cluster.close()
        self.cluster = Cluster(replace(SHAPE, windows=[[]] * self.workers), self.logs)

    def has(self, program: str) -> bool:
        return self._outside.has(program)

    def reserve_address(self, place: Place | None = None) -> str:
        if place is None:
            return self._outside.reserve_address()
        self.cluster.check(place)
        return f"{fabric_address(place)}:{self.cluster.new_port()}"

    def write(self, name: str, text: str) -> str:
        (self.cluster.scratch / name).write_text(text, encoding="utf-8")
        return str(self.cluster.scratch / name)

    def _id(self, guest: Guest, pid: int) -> int:
        if guest not in self._numbered:
            self._numbered.append(guest)
            self.machines.add(guest.name)
        return (self._numbered.index(guest) + 1) << PID_BITS | pid

    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        self._jobs.pop(name, None)
        if place is None:
            return self._outside.start(name, command, listens_on)
        guest, log = self.cluster.guest(place), self.cluster.logs / f"{name}.log"
        job = self._jobs[name] = Job(guest, command, log, directory=self.cluster.scratch)
        if listens_on:
            port = int(listens_on.rpartition(":")[2])
            probe = f"grep -q ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6"
            await_jobs(name, [job], f"listen on {listens_on}", lambda: not guest.attempt(probe)[0])
        return self._id(guest, job.pid)

    def run(
        self,
        command: Sequence[str],
        interrupt_after: float | None = None,
        place: Place | None = None,
    ) -> str:
        if place is None:
            return self._outside.run(command, interrupt_after)
        guest, name = self.cluster.guest(place), Path(command[0]).name
        self.machines.add(guest.name)
        log = self.cluster.logs / f"{name}-{next(self._runs)}@{guest.name}.log"
        job = Job(guest, command, log, directory=self.cluster.scratch)
        if interrupt_after is not None and job.pid and job.wait(interrupt_after) is None:
            job.signal(signal.SIGINT)
        status = job.wait(job.time_limit)
        if status != 0:
            job.stop()
            how = f"took over {job.time_limit:.0f} s" if status is None else f"failed ({status})"
            raise OffpathError(f"{name} {how} on {guest.name}:\n{tail(log)}")
        return job.output()

    def refit(self, place: Place, kernel: str | None = None, cores: int = 1) -> None:
        """Starts to boot that guest with one of `Image.kernels`, unless it is so already."""
        guest = self.cluster.refit(place, kernel, cores)
        for name, job in list(self._jobs.items()):
            if job.guest.name == guest.name and job.guest is not guest:
                del self._jobs[name]

    def prepare(self, name: str, manifest: apps.Manifest) -> Deployment:
        """An app that has not been started."""
        if name in self.apps:
            raise OffpathError(f"an app named {name} is already up; stop it first")
        manifest = self._with_settings(manifest)
        checked = apps.check(Path(self.write(f"{name}.toml", apps.as_toml(manifest))))
        self.apps[name] = Deployment(self.cluster, name, checked, self._outside.reserve_address())
        return self.apps[name]

    def deploy(self, name: str, manifest: apps.Manifest) -> Service:
        app = self.prepare(name, manifest)
        app.start()
        app.await_ready()
        guests = {part.guest.name: part.guest for part in app.parts.values()}
        pids = {"supervisor": [self._id(part.guest, part.pid) for part in app.parts.values()]}
        for it in filter(lambda process: process["pid"], app.status()["processes"]):
            pids.setdefault(it["role"], []).append(self._id(guests[it["guest"]], it["pid"]))
        return Service(app.url or "", pids)

    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        self.apps[name].set_weight(tenant, weight)

    def traces(self, name: str) -> list[traces.Trace]:
        return self.apps[name].traces()

    def await_output(self, name: str, pattern: str) -> str:
        if name not in self.apps and name not in self._jobs:
            return self._outside.await_output(name, pattern)
        jobs = list(self.apps[name].parts.values()) if name in self.apps else [self._jobs[name]]
        return await_output(name, jobs, pattern)

    def stop(self, name: str) -> None:
        if name in self.apps:
            self.apps.pop(name).stop()
        elif name in self._jobs:
            self._jobs[name].stop()
        else:
            self._outside.stop(name)

    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        return self._outside.fetch(url, headers, form)

    def cpu_seconds(self, pids: Sequence[int]) -> float:
        total = self._outside.cpu_seconds([pid for pid in pids if pid >> PID_BITS == 0])
        for number, guest in enumerate(self._numbered, 1):
            own = [own_pid(pid) for pid in pids if pid >> PID_BITS == number]
            if not own:
                continue
            status, output = guest.attempt("cat " + " ".join(f"/proc/{pid}/stat" for pid in own))
            if status != 0:
                raise OffpathError(f"a measured process has died; see {self.logs}")
            for line in output.splitlines():
                user, kernel = line.rpartition(")")[2].split()[11:13]
                total += (int(user) + int(kernel)) / TICKS_PER_SECOND
        return total
