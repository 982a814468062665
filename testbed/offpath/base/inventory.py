"""An inventory, as `offpathd` has read and checked it."""

import ipaddress
import os
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from offpath import apps
from offpath.base.errors import UsageError

Table = dict[str, Any]
#: On a DPU, that of hetero-netns's daemon.
NETNS_PORT = 7479


def ip_of(address: str) -> str:
    """Without its prefix length."""
    return address.partition("/")[0]


def host_and_port(ip: str, port: int | str) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


@dataclass(frozen=True, eq=False)
class Machine:
    """A node, or a node's DPU."""

    name: str
    #: Its table in the inventory.
    table: Table
    #: For a DPU, its node.
    host: "Machine | None" = None

    @property
    def roles(self) -> Sequence[str]:
        return ["dpu"] if self.host else self.table["roles"]

    @property
    def serves(self) -> bool:
        """Whether a part of an app can run on it."""
        return not {"worker", "ingress", "dpu"}.isdisjoint(self.roles)

    @property
    def ports(self) -> dict[str, Table]:
        """By network. A DPU's image configures its own end of the link."""
        ports = {name: self.table.get(name) for name in ("fabric", "external")}
        if dpu := self.table.get("dpu"):
            link = dpu["link"]
            ports["link"] = {"address": link["host"], "interface": link["interface"], "mtu": None}
        return {name: port for name, port in ports.items() if port}

    def ip(self, network: str) -> str | None:
        port = self.ports.get(network)
        return ip_of(port["address"]) if port else None

    @property
    def reachable_at(self) -> str:
        """From the other machines."""
        return self.table["address"] or self.ip("fabric") or ""

    @property
    def assignments(self) -> list[str]:
        """Of variables, for all that Offpath starts on it. A server may have several RDMA NICs."""
        return [f"OFFPATH_RDMA_ADDRESS={ip}"] if (ip := self.ip("fabric")) else []

    def from_outside(self, url: str, ssh_ip: str) -> str:
        """The `url` that a server on this node has announced, as others reach it."""
        scheme, _, address = url.partition("://")
        ip, _, port = address.rpartition(":")
        if ip.strip("[]") not in {"0.0.0.0", "::", ssh_ip}:
            return url
        return f"{scheme}://{host_and_port(self.table['address'], port)}"


def _without_nulls(table: Table) -> Table:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


class Inventory:
    def __init__(self, file: Path) -> None:
        self.file = file.absolute()
        self._tables = apps.check(file)
        if "cluster" not in self._tables:
            raise UsageError(f"{file} is an app's manifest, not an inventory")
        self.cluster: Table = self._tables["cluster"]
        self.ssh: Table = self._tables["ssh"]
        #: By name, each node before its DPU.
        self.machines: dict[str, Machine] = {}
        for name, node in self._tables["nodes"].items():
            host = self.machines[name] = Machine(name, node)
            if node["dpu"]:
                self.machines[f"{name}-dpu"] = Machine(f"{name}-dpu", node["dpu"], host)

    def with_role(self, role: str) -> list[Machine]:
        return [machine for machine in self.machines.values() if role in machine.roles]

    @property
    def client(self) -> Machine:
        """The node that load comes from."""
        roles = ["client", "control", "ingress", "worker"]
        return next(machine for role in roles for machine in self.with_role(role))

    def named(self, names: Sequence[str]) -> list[Machine]:
        names = [name.strip().lower() for name in names]
        if unknown := [name for name in names if name not in self.machines]:
            known = ", ".join(self.machines)
            raise UsageError(f"{self.file} has no machine {unknown[0]!r}, only {known}")
        return [machine for name, machine in self.machines.items() if name in names]

    def dpu_of(self, node: Machine) -> Machine | None:
        return self.machines.get(f"{node.name}-dpu")

    def k3s_address(self, machine: Machine) -> str | None:
        """On the one network that k3s runs on: management, if the DPUs have ports there."""
        members = [it for it in self.machines.values() if it.roles != ["client"]]
        is_on_fabric = all("fabric" in it.ports for it in members)
        if is_on_fabric and not all(it.table["address"] for it in members):
            return machine.ip("fabric")
        return machine.table["address"] or None

    def warnings(self) -> list[str]:
        """What is allowed, and seldom meant."""
        found = []
        if not self.ssh["keys"]:
            found.append("`ssh.keys` is empty, so nobody could log in to an image built from this")
        ports = {
            name: ipaddress.ip_interface(it.ports["fabric"]["address"])
            for name, it in self.machines.items()
            if "fabric" in it.ports
        }
        for name, port in ports.items():
            first, its = next(iter(ports.items()))
            if port.ip not in its.network or its.ip not in port.network:
                found.append(
                    f"the fabric addresses of {first} ({its}) and {name} ({port}) share no subnet;"
                    " correct one, or give both machines a route"
                )
        return found

    def state(self) -> Path:
        """The private folder of this cluster's secrets and host keys. Makes it if need be."""
        base = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        folder = Path(base, "offpath/clusters", self.cluster["name"]).absolute()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    def private_paths(self) -> list[Path]:
        """What stays on this machine, even if it lies in an app's folder."""
        identity = self.ssh["identity"]
        return [self.state().parent, Path.home() / ".ssh", *([Path(identity)] if identity else [])]

    def as_toml(self, windows: Mapping[str, Sequence[str]] = {}, **cluster: object) -> str:
        """For the machines, with these changes, and without the paths that are this machine's."""
        tables = deepcopy(self._tables)
        tables["cluster"] |= {"app": None, **cluster}
        tables["ssh"] |= {"identity": None, "config": None}
        for node, devices in windows.items():
            tables["nodes"][node]["dpu"]["windows"] = list(devices)
        return tomli_w.dumps(_without_nulls(tables))


def place(app: Path, inventory: Path) -> Table:
    """Which machine runs which part of an app."""
    return apps.ask("place", f"--inventory={inventory}", "--", str(app))


def machines_in(placement: Table) -> list[str]:
    """Those that have a part, in the order in which to stop them so that few see a peer die."""
    placed, gateway = placement["nodes"].values(), placement["gateway"]
    names = [
        gateway and gateway["machine"],
        *(it[side] for side in ("host", "dpu") for it in placed),
    ]
    return list(dict.fromkeys(filter(None, names)))
