"""An inventory as experiments see it. Whatever has no place runs on its client node."""

import base64
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn

from offpath import apps
from offpath.base import archive, machine, ssh, traces
from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine, host_and_port, machines_in
from offpath.base.ssh import Unreachable
from offpath.targets.inventory import serve
from offpath.targets.inventory.deployment import Deployment
from offpath.targets.inventory.link import Job, Link
from offpath.targets.inventory.session import Session, machines_for_experiments
from offpath.targets.jobs import await_output
from offpath.targets.target import (
    PID_BITS,
    PROBE,
    Fidelity,
    Place,
    Reply,
    Service,
    Target,
    Unsupported,
    own_pid,
)

#: What `systemd-detect-virt` calls a machine whose every instruction is emulated.
EMULATORS = {"qemu", "bochs"}
SIDES: list[Literal["host", "dpu"]] = ["host", "dpu"]


class Remote(Target):
    name = "inventory"
    fidelity: Fidelity = "software"
    inventory: ClassVar[Inventory]

    @classmethod
    def of(cls, file: Path) -> type["Remote"]:
        """The target that this inventory describes."""
        inventory = Inventory(file)
        return type(cls.__name__, (cls,), {"inventory": inventory, "file": inventory.file})

    def __init__(self, logs: Path) -> None:
        super().__init__(logs)
        inventory, cluster = self.inventory, self.inventory.cluster
        self._workers, self._client = inventory.with_role("worker"), inventory.client
        self._ingress = next(iter(inventory.with_role("ingress")), self._client)
        self.ingress, self.fabric = Place(0, "ingress"), cluster["fabric"]
        if self.fabric == "doca" and cluster["engines"] == "host":
            self.fabric = "verbs"
        self.workers = len(self._workers)
        dpus = [inventory.dpu_of(worker) for worker in self._workers[:2]]
        self.has_dpu = cluster["engines"] == "auto" and all(
            dpu and (dpu.table["model"] == "virtual") != (self.fabric == "doca") for dpu in dpus
        )
        self._apps: dict[str, Deployment] = {}
        self._jobs: dict[str, Job] = {}
        self._written: dict[str, str] = {}
        self._session = Session(inventory, machines_for_experiments(inventory), logs)
        if any(it["virtualisation"] in EMULATORS for it in self._session.surveys.values()):
            self.fidelity = "emulated"

    def __exit__(self, *failure: object) -> None:
        with closing(self):
            if isinstance(failure[1], Exception) and not isinstance(failure[1], Unreachable):
                self._session.check()

    def close(self) -> None:
        with closing(self._session):
            # So that none is waited for below.
            with suppress(Unreachable):
                self._session.check()
            for name in [*reversed(self._jobs), *reversed(self._apps)]:
                with suppress(OffpathError):
                    self.stop(name)

    @classmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        serve.serve(cls.inventory, file, listen)
        sys.exit(0)

    @classmethod
    def machine(cls) -> dict[str, Any]:
        inventory = cls.inventory
        with closing(Session(inventory, machines_for_experiments(inventory), Path())) as session:
            session.warn_of_service()
            digests = session.call_all("run", ["sh", "-c", 'sha256sum <"$(command -v offpathd)"'])
        machines = {
            machine.name: session.descriptions[machine]
            | {
                "roles": list(machine.roles),
                "model": machine.table.get("model"),
                "flavour": found["flavour"] or "stock",
                "virtualisation": found["virtualisation"],
                "rdma_nics": found.every("rnic"),
                "offpathd_sha256": digests[machine].split()[0],
            }
            for machine, found in session.surveys.items()
        }
        cluster = {key: inventory.cluster[key] for key in ("name", "fabric", "engines")}
        return machine.describe() | {"cluster": cluster | {"machines": machines}}

    def _at(self, place: Place | None) -> Machine:
        if place is None or place.side == "ingress":
            return self._ingress if place else self._client
        if place.node >= len(self._workers):
            raise Unsupported(f"it needs {place.node + 1} workers, and the inventory has fewer")
        worker = self._workers[place.node]
        machine = self.inventory.dpu_of(worker) if place.side == "dpu" else worker
        if not machine or machine not in self._session.machines:
            raise Unsupported(f"it needs a DPU on {worker.name}")
        return machine

    def _inner_ip(self, machine: Machine) -> str:
        """Where workers and the ingress reach it."""
        return machine.ip("fabric") or self._session.surveys[machine].ssh_ip

    def _ip_for_clients(self, machine: Machine) -> str:
        shared = [it for it in ("external", "fabric") if it in self._client.ports]
        found = filter(None, map(machine.ip, shared))
        return next(found, self._session.surveys[machine].ssh_ip)

    def _address(self, ip: str) -> str:
        return host_and_port(ip, self._session.reserve_ports(1)[0])

    def _id(self, machine: str, pid: int) -> int:
        return list(self.inventory.machines).index(machine) << PID_BITS | pid

    def runs_at(self, pid: int, place: Place) -> bool:
        return self._id(self._at(place).name, own_pid(pid)) == pid

    @property
    def session(self) -> Session:
        return self._session

    @cached_property
    def _lacking_doca(self) -> list[str]:
        sides = [
            self._at(Place(node, side)) for node in range(len(self._workers[:2])) for side in SIDES
        ]
        probes = ssh.on_all(sides, lambda it: self._session[it].call("run", PROBE))
        return [it.name for it, said in probes.items() if json.loads(said)["doca"]]

    def has_doca(self) -> bool:
        return self.has_dpu and self.fabric == "doca" and not self._lacking_doca

    def _first_dpu(self) -> Machine | None:
        dpu = self.inventory.dpu_of(self._workers[0])
        return dpu if dpu in self._session.machines else None

    def dpu_model(self) -> str | None:
        return dpu.table["model"] if (dpu := self._first_dpu()) else None

    def window(self) -> str | None:
        dpu = self._first_dpu()
        # A deployed app may have its pools in any of them.
        is_free = dpu and not self._session.serving() and not self._session.taken
        return next(iter(dpu.table["windows"]), None) if dpu and is_free else None

    def has(self, program: str) -> bool:
        return any(self._session.call_all("has", program).values())

    def reserve_address(self, place: Place | None = None) -> str:
        machine = self._at(place)
        is_inner = place and place.side != "ingress"
        return self._address(self._inner_ip(machine) if is_inner else self._ip_for_clients(machine))

    def write(self, name: str, text: str) -> str:
        if self._written.get(name) != text:
            self._session.call_all("write", name, text)
            self._written[name] = text
        return f"{self._session.scratch}/{name}"

    def put(self, name: str, content: bytes) -> str:
        path = f"{self._session.scratch}/{name}"
        ssh.on_all(self._session.machines, lambda it: self._session[it].upload(name, content))
        self._session.call_all("run", ["chmod", "755", path])
        return path

    @property
    def own_folder(self) -> str:
        return self._session.scratch

    def _link(self, place: Place | None) -> Link:
        self.machines.add(self._at(place).name)
        return self._session[self._at(place)]

    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        link = self._link(place)
        job = self._jobs[name] = link.start(command, self.logs / f"{name}.log", listens_on)
        return self._id(job.machine, job.pid)

    def run(
        self,
        command: Sequence[str],
        interrupt_after: float | None = None,
        place: Place | None = None,
    ) -> str:
        return str(self._link(place).call("run", command, interrupt_after))

    def _prepare(self, name: str, manifest: apps.Manifest, **cluster: object) -> Deployment:
        """With the folders that its functions run in."""
        if name in self._apps:
            raise OffpathError(f"an app named {name} is already up; stop it first")
        manifest = self._with_settings(manifest)
        self._at(Place(len(manifest.get("nodes", ["worker"])) - 1))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{name}.toml")
            file.write_text(apps.as_toml(manifest), encoding="utf-8")
            app = self._apps[name] = Deployment(self._session, name, file, **cluster)
            names: dict[Path, str] = {}
            for function in manifest["functions"].values():
                if (own := Path(function.get("directory", ""))).is_absolute() and own.is_dir():
                    function["directory"] = app.path_of(names.setdefault(own, str(len(names))))
            file.write_text(apps.as_toml(manifest), encoding="utf-8")
            private = self.inventory.private_paths()
            app.folders = {
                it: archive.pack(archive.folder(own, private, self._session.pythons))
                for own, it in names.items()
            }
            app.folders |= {"app": archive.pack({"app.toml": file})}
        return app

    def _uses_hardware(self, app: Deployment) -> bool:
        """Whether its messages cross real RDMA NICs, with no stand-in for a DPU."""
        placed, gateway = app.placement["nodes"].values(), app.placement["gateway"]
        ends = {node["dpu"] or node["host"] for node in placed}
        ends |= {gateway["machine"]} if gateway else set()
        machines = self.inventory.named(list(ends))
        return (
            app.placement["network"]["fabric"] in {"verbs", "doca"}
            and len(machines_in(app.placement)) > 1
            and all(self._session.surveys[it].has("rnic") for it in machines)
            and all(it.table.get("model") != "virtual" for it in machines)
        )

    def _deploy(
        self, name: str, manifest: apps.Manifest, listen: str = "", **cluster: object
    ) -> Service:
        app = self._prepare(name, manifest, **cluster)
        if gateway := app.placement["gateway"]:
            machine = self.inventory.machines[gateway["machine"]]
            app.metrics_ip = self._ip_for_clients(machine)
            is_inner = machine is not self._ingress
            ip = self._inner_ip(machine) if is_inner else app.metrics_ip
            app.listen_on(listen or self._address(ip))
        app.start()
        app.await_ready()
        self.machines.update(job.machine for job in app.jobs)
        if self.fidelity == "software" and self._uses_hardware(app):
            self.fidelity = "hardware"
        pids = {"supervisor": [self._id(job.machine, job.pid) for job in app.jobs]}
        for it in filter(lambda process: process["pid"], app.status()["processes"]):
            pids.setdefault(it["role"], []).append(self._id(it["machine"], it["pid"]))
        return Service(app.url or "", pids, app.metrics if gateway else None)

    def deploy(self, name: str, manifest: apps.Manifest) -> Service:
        is_on_path = manifest.get("network", {}).get("mode") == "on-path"
        if is_on_path and self.has_dpu and self.fabric == "doca" and not self.has_doca():
            raise Unsupported(f"`on-path` needs DOCA's DMA, which {self._lacking_doca[0]} lacks")
        return (
            self._deploy(name, manifest) if self.has_dpu else self.deploy_on_hosts(name, manifest)
        )

    def deploy_on_hosts(self, name: str, manifest: apps.Manifest, listen: str = "") -> Service:
        return self._deploy(name, manifest, listen, engines="host")

    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        self._apps[name].set_weight(tenant, weight)

    def traces(self, name: str) -> list[traces.Trace]:
        return self._apps[name].traces()

    def await_output(self, name: str, pattern: str) -> str:
        jobs = self._apps[name].jobs if name in self._apps else [self._jobs[name]]
        return await_output(name, jobs, pattern)

    def stop(self, name: str) -> None:
        (self._apps.pop(name) if name in self._apps else self._jobs[name]).stop()

    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        status, body = self._session[self._client].call("fetch", url, dict(headers), form)
        return Reply(status, base64.b64decode(body))

    def cpu_use(self) -> dict[str, dict[str, float]]:
        return {machine.name: it for machine, it in self._session.call_all("cpu_use").items()}

    def cpu_seconds(self, pids: Sequence[int]) -> float:
        by_machine = defaultdict(list)
        for pid in pids:
            by_machine[list(self.inventory.machines.values())[pid >> PID_BITS]].append(own_pid(pid))

        def ask(machine: Machine) -> float:
            if (seconds := self._session[machine].call("cpu_seconds", by_machine[machine])) is None:
                raise OffpathError(
                    f"a measured process on {machine.name} has died; see {self.logs}"
                )
            return float(seconds)

        return sum(ssh.on_all(list(by_machine), ask).values())
