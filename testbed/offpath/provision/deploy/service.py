"""The app that `offpath deploy` has installed, as `offpath.service` runs it on the machines."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from offpath.base import parts
from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine
from offpath.base.ssh import Login
from offpath.provision.deploy import survey

STATE_DIRECTORY = "/run/offpath"
#: As long as a part gives its functions, which is enough under emulation.
START_S = 120.0
POLL_S = 0.5
#: The first starts may fail for an address that a port is still getting.
RESTARTS = 3
LOG_LINES = 10


class Service:
    def __init__(self, inventory: Inventory, machines: Sequence[Machine] | None = None) -> None:
        """On `machines`, or else on all that can run a part of it."""
        machines = machines or [it for it in inventory.machines.values() if it.serves]
        self._inventory = inventory
        self._logins = {machine.name: Login(inventory, machine) for machine in machines}
        self._parts = {name: partial(self._ask, name) for name in self._logins}

    def _run(self, machine: str, words: Sequence[str]) -> tuple[int, str]:
        login = self._logins[machine]
        done = login.run(login.as_root(words))
        return done.returncode, done.stderr if done.returncode else done.stdout

    def _ask(self, machine: str, arguments: Sequence[str]) -> tuple[int, str]:
        state = f"OFFPATH_STATE_DIR={STATE_DIRECTORY}"
        code, text = self._run(machine, ["env", state, "offpathd", *arguments])
        return code, "offpath.service is not running" if "no app is running" in text else text

    def status(self) -> dict[str, Any]:
        found = parts.status(self._parts, "machine")
        if len(found["silent"]) == len(self._parts):
            causes = "".join(f"\n  {name}: {cause}" for name, cause in found["silent"].items())
            raise OffpathError(f"no machine runs an app; `offpath deploy` installs one{causes}")
        if found["url"]:
            name = next(it["machine"] for it in found["processes"] if it["role"] == "gateway")
            machine = self._inventory.machines[name]
            ssh_ip = survey.take(self._inventory, machine).ssh_ip
            found["tunnel"] = self._logins[name].tunnel(found["url"])
            found["url"] = machine.from_outside(found["url"], ssh_ip)
        return found

    def by_machine(self, *arguments: str) -> dict[str, Any]:
        return parts.gather(self._parts, *arguments)

    def set_weight(self, tenant: str, weight: int) -> None:
        parts.set_weight(self._parts, tenant, weight)

    def _troubles(self) -> dict[str, bool]:
        """The machines whose part is not ready, and whether systemd has seen it fail."""
        found = parts.reports(self._parts)[0]
        late = [name for name in self._parts if not found.get(name, {}).get("ready")]
        return {name: name not in found and self._has_failed(name) for name in late}

    def _has_failed(self, machine: str) -> bool:
        show = ["systemctl", "show", "--property=ActiveState,NRestarts", "offpath.service"]
        unit = dict(line.partition("=")[::2] for line in self._run(machine, show)[1].splitlines())
        return unit.get("ActiveState") == "failed" or int(unit.get("NRestarts", 0)) >= RESTARTS

    def await_ready(self) -> None:
        give_up = time.monotonic() + START_S
        while troubles := self._troubles():
            failed = [name for name, has_failed in troubles.items() if has_failed]
            if failed or time.monotonic() > give_up:
                journal = ["journalctl", "--quiet", "--output=cat", f"--lines={LOG_LINES}"]
                tails = [
                    f"\nits last output on {name}:\n"
                    + self._run(name, [*journal, "--unit=offpath.service"])[1].rstrip()
                    for name in failed or troubles
                ]
                raise OffpathError("the app does not come up;" + "".join(tails))
            time.sleep(POLL_S)
