"""The connections to a cluster's machines, and what they share: a scratch folder and ports."""

import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from offpath.base import ssh
from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine
from offpath.base.ssh import Login, Unreachable
from offpath.provision.deploy import survey
from offpath.targets.inventory.link import Link

#: Below the ports that Linux hands out by itself.
PORTS = range(20000, 30000)
#: How long a machine gets to show that it is still there, after something has failed.
DOUBT_S = 5.0


def machines_for_experiments(inventory: Inventory) -> list[Machine]:
    uses_dpus = inventory.cluster["engines"] == "auto"
    return [
        machine
        for machine in inventory.machines.values()
        if (uses_dpus if machine.host else machine.serves or machine is inventory.client)
    ]


class Session:
    def __init__(self, inventory: Inventory, machines: Sequence[Machine], logs: Path) -> None:
        """Starts nothing anywhere unless every machine is reachable and provisioned."""
        self.inventory, self.machines, self.logs = inventory, machines, logs
        self.surveys = ssh.on_all(machines, partial(survey.take, inventory))
        bare = [
            m.name for m, it in self.surveys.items() if not all(map(it.has, ["offpathd", "python"]))
        ]
        if bare:
            cure = f"run `offpath deploy {inventory.file}`"
            raise OffpathError(f"Offpath is not installed on {', '.join(bare)}; {cure}")
        self.pythons = survey.pythons(self.surveys)
        #: The same path on every machine.
        self.scratch = f"/tmp/offpath-run-{secrets.token_hex(8)}"
        #: The windows that apps have, by node.
        self.taken: set[tuple[str, str]] = set()
        self._next_port = secrets.randbelow(len(PORTS))
        self._links: dict[str, Link] = {}
        try:
            for machine in machines:
                self._links[machine.name] = Link(Login(inventory, machine), self.scratch)
            self.descriptions = self.call_all("describe")
        except BaseException:
            self.close()
            raise

    def __getitem__(self, machine: Machine | str) -> Link:
        return self._links[machine if isinstance(machine, str) else machine.name]

    def call_all(self, method: str, *arguments: object) -> dict[Machine, Any]:
        return ssh.on_all(self.machines, lambda machine: self[machine].call(method, *arguments))

    def serving(self) -> list[Machine]:
        """The machines on which the deployed app is running."""
        return [machine for machine, found in self.surveys.items() if found.has("running")]

    def warn_of_service(self) -> None:
        if names := ", ".join(machine.name for machine in self.serving()):
            cure = "`offpath deploy --remove-app` removes it"
            print(f"offpath: the deployed app also runs on {names}; {cure}", file=sys.stderr)

    def reserve_ports(self, count: int) -> range:
        """Consecutive ones that are free on every machine."""
        for _ in range(100):
            first = PORTS[self._next_port % (len(PORTS) - count)]
            self._next_port += count
            ports = range(first, first + count)
            if all(self.call_all("are_free", list(ports)).values()):
                return ports
        raise OffpathError(f"no port from {PORTS[0]} to {PORTS[-1]} is free on every machine")

    def check(self) -> None:
        """Raises if a machine has gone, which is then the cause of whatever else has failed."""
        failures = ssh.on_each(
            self.machines, lambda it: self[it].call("has", "sh", time_limit=DOUBT_S)
        )[1]
        for machine in failures:
            self[machine].abandon()
        ssh.refuse(failures)

    def close(self) -> None:
        def close(machine: Machine) -> None:
            with suppress(Unreachable, OSError):
                self[machine].pull()
            self[machine].close()

        ssh.on_each([it for it in self.machines if it.name in self._links], close)
