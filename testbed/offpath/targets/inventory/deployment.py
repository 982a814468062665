"""One app on the cluster: a part of it, `offpathd up --inventory`, on each machine that has one."""

import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from offpath.base import archive, parts, ssh
from offpath.base.errors import OffpathError
from offpath.base.inventory import Table, host_and_port, machines_in, place
from offpath.base.ssh import Unreachable
from offpath.targets.inventory.executor import UNPRIVILEGED, USER
from offpath.targets.inventory.link import Job
from offpath.targets.inventory.session import Session
from offpath.targets.jobs import await_output
from offpath.targets.spread import SpreadApp

#: The fabric's, an agent's, an engine's and that of the metrics.
PORTS = 4


class Deployment(SpreadApp):
    label = "machine"

    def __init__(self, session: Session, name: str, manifest: Path, **cluster: object) -> None:
        """Reserves what the app needs, with these changes to the inventory's `[cluster]`.

        It gets ports, windows and a key of its own, so that it can run beside other apps.
        """
        self._session, self.name, self._manifest = session, name, manifest
        self._folder = f"{name}.{secrets.token_hex(4)}"
        self._jobs: list[Job] = []
        self._cleanup = ExitStack()
        #: Tar files for the machines, by the name of the folder that each becomes.
        self.folders: Mapping[str, bytes] = {}
        #: An address of its gateway's machine, where that serves `/metrics`.
        self.metrics_ip = "127.0.0.1"
        ports = session.reserve_ports(PORTS)
        self._metrics_port = ports[-1]
        self._cluster = {**cluster, "port": ports[0], "metrics_port": ports[-1]}
        self._windows = {
            dpu.host.name: [
                it for it in dpu.table["windows"] if (dpu.host.name, it) not in session.taken
            ]
            for dpu in session.inventory.machines.values()
            if dpu.host
        }
        self.placement = self._place()
        self.url: str | None = None
        self._tunnel: list[str] | None = None
        self._take_dpus()

    def _inventory(self) -> str:
        return self._session.inventory.as_toml(self._windows, **self._cluster)

    def _place(self) -> Table:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(self._inventory())
            file.flush()
            return place(self._manifest, Path(file.name))

    def _take_dpus(self) -> None:
        serving = {machine.name for machine in self._session.serving()}
        placed = self.placement["nodes"].values()
        if busy := [it["dpu"] for it in placed if it["dpu"] in serving and it["windows"]]:
            cure = "remove it with `offpath deploy --remove-app`"
            raise OffpathError(f"the deployed app may be using the windows of {busy[0]}; {cure}")
        taken = {(it["host"], window) for it in placed for window in it["windows"].values()}
        self._session.taken |= taken
        self._cleanup.callback(self._session.taken.difference_update, taken)

    def listen_on(self, address: str) -> None:
        self._cluster["listen"] = address

    def path_of(self, folder: str) -> str:
        """Where one of `folders` is on the machines."""
        return f"{self._session.scratch}/{self._folder}/{folder}"

    @property
    def jobs(self) -> list[Job]:
        return self._jobs

    @property
    def metrics(self) -> str:
        return f"http://{host_and_port(self.metrics_ip, self._metrics_port)}/metrics"

    def _on_each(self, *command: str) -> None:
        machines = self._session.inventory.named(machines_in(self.placement))
        ssh.on_all(machines, lambda it: self._session[it].call("run", command))

    def _runs_functions(self, machine: str) -> bool:
        return any(it["host"] == machine for it in self.placement["nodes"].values())

    def _send(self, folders: Mapping[str, bytes]) -> None:
        for folder, packed in folders.items():
            file = f"{self._folder}.{secrets.token_hex(4)}.tar"
            for machine in machines_in(self.placement):
                self._session[machine].upload(file, packed)
            # Not as root, since at a reload functions may have left links there.
            self._on_each(*UNPRIVILEGED, "mkdir", "-p", self.path_of(folder))
            self._on_each(*UNPRIVILEGED, "tar", "-xf", file, "-C", self.path_of(folder))
            self._on_each("rm", file)

    def start(self) -> None:
        session, key = self._session, secrets.token_hex(32)
        self._on_each("install", "-d", f"--owner={USER}", f"--group={USER}", self.path_of(""))
        self._send(self.folders)
        gateway = (self.placement["gateway"] or {}).get("machine")
        for machine in machines_in(self.placement):
            link = session[machine]
            metrics = self.metrics_ip if machine == gateway else "127.0.0.1"
            command = [
                *("offpathd", "up", f"{self.path_of('app')}/app.toml", "--key-file=-"),
                "--inventory=" + link.call("write", f"{self._folder}.toml", self._inventory()),
                "--machine-file=" + link.call("write", f"{self._folder}.machine", machine),
                "--metrics=" + host_and_port(metrics, self._metrics_port),
                "--address=" + session.surveys[session.inventory.machines[machine]].ssh_ip,
            ]
            # DOCA and F-Stack need root, on machines where no function runs.
            is_root = not self._runs_functions(machine)
            log = session.logs / f"{self.name}@{machine}.log"
            self._jobs.append(link.start(command, log, secret=key, is_root=is_root))
        self._cleanup.enter_context(closing(self.relay(self.placement)))

    def await_ready(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        super().await_ready(meanwhile)
        if gateway := self.placement["gateway"]:
            announced = await_output(self.name, self._jobs, r"offpath: serving (\S+)")
            machine = self._session.inventory.machines[gateway["machine"]]
            self.url = machine.from_outside(announced, self._session.surveys[machine].ssh_ip)
            self._tunnel = ssh.Login(self._session.inventory, machine).tunnel(announced)

    def status(self) -> Table:
        return super().status() | {"tunnel": self._tunnel}

    def reload(self, file: Path, functions: Sequence[str] = ()) -> None:
        self._place()
        old, session = self.folders["app"], self._session
        new = archive.app(file, session.inventory.private_paths(), session.pythons)
        self._send({"app": archive.difference(old, new)})
        parts.reload(
            self.askers, lambda: self._send({"app": archive.difference(new, old)}), functions
        )
        self.folders = {"app": new}

    def stop(self, drain_s: float = 0) -> None:
        self._cleanup.close()
        # The gateway answers its open requests as it stops, for which it needs the other parts.
        gateway = (self.placement["gateway"] or {}).get("machine")
        for job in sorted(self._jobs, key=lambda it: it.machine != gateway):
            with suppress(Unreachable):
                job.stop(drain_s if job.machine == gateway else 0)
