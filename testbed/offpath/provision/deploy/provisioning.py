"""`offpath deploy`: looks at the machines, works out what each should have, and plays the roles."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from offpath.base import ssh
from offpath.base.errors import OffpathError, UsageError
from offpath.base.inventory import Inventory, Machine, ip_of, machines_in, place
from offpath.provision.deploy import playbook, survey
from offpath.provision.deploy.changes import ARCHITECTURES, Changes, Provisions
from offpath.provision.deploy.service import Service
from offpath.provision.deploy.survey import Survey

_LINK_S = 90


def _examine(inventory: Inventory, machine: Machine) -> Survey:
    """Refuses a machine that provisioning would fail on, or cut off."""
    found, name = survey.take(inventory, machine), machine.name
    if not found.has("systemd") or not (found.has("flavour") or found.has("apt")):
        raise OffpathError(f"{name} is neither an Offpath image nor Debian or Ubuntu with systemd")
    if found["architecture"] not in ARCHITECTURES:
        raise OffpathError(f"{name} is {found['architecture']}; Offpath needs x86-64 or arm64")
    if found.has("built_in") and found["machine"] != name:
        raise UsageError(f"the machine at the address of {name} was built as {found['machine']}")
    for address, interface in found.interfaces.items():
        for network, port in machine.ports.items():
            if ip_of(address) == found.ssh_ip and port["interface"] == interface:
                raise UsageError(
                    f"{name} is reached through {interface}, which is also its"
                    f" `{network}.interface`; leave that key out, so that the port stays as it is"
                )
    return found


def _deliver(inventory: Inventory, changes: Mapping[Machine, Changes], work: Path) -> None:
    variables = {
        ssh.Login(inventory, machine): {f"offpath_{k}": v for k, v in asdict(own).items()}
        for machine, own in changes.items()
    }
    if not playbook.play(variables, work):
        raise OffpathError("provisioning failed, as shown above; mend that and run it again")


def _awaits_its_link(machine: Machine, surveys: Mapping[Machine, Survey]) -> bool:
    """Whether it is a DPU that can be reached only once its host has been provisioned."""
    if not machine.host or machine.host not in surveys:
        return False
    link = machine.table["link"]
    return bool(link["interface"]) and link["host"] not in surveys[machine.host].interfaces


def _examine_dpu(inventory: Inventory, dpu: Machine) -> Survey:
    """One that has just said that it is up may not have its address yet."""
    give_up, has_said = time.monotonic() + _LINK_S, False
    while True:
        try:
            return _examine(inventory, dpu)
        except ssh.Unreachable as error:
            if ssh.NOT_FORWARDED not in str(error) or time.monotonic() > give_up:
                raise
        if not has_said:
            print(f"offpath: waiting up to {_LINK_S} s for {dpu.name} to answer", file=sys.stderr)
        has_said = True
        time.sleep(1)


def _look(inventory: Inventory, machines: Sequence[Machine]) -> dict[Machine, Survey]:
    """At all that can be reached now."""
    surveys = ssh.on_all([it for it in machines if not it.host], partial(_examine, inventory))
    # With no address on the link, a host would send that traffic to its default route.
    dpus = [it for it in machines if it.host and not _awaits_its_link(it, surveys)]
    return surveys | ssh.on_all(dpus, partial(_examine_dpu, inventory))


def _describe(machines: Sequence[Machine], changes: Mapping[Machine, Changes]) -> str:
    lines = []
    for machine in machines:
        unseen = ["can be looked at only once its host has its address on the link"]
        own = list(changes[machine].describe()) if machine in changes else unseen
        lines += [f"\n  {machine.name}: {it}" for it in own]
    return f"a deploy would change this:{''.join(lines)}" if lines else "nothing would change"


def deploy(
    file: Path,
    *,
    app: Path | None = None,
    remove_app: bool = False,
    only: Sequence[str] = (),
    new_host_keys: Sequence[str] = (),
    programs: Mapping[str, Path] = {},
    only_checks: bool = False,
    has_workloads: bool = False,
) -> str:
    """Says what runs now, or what would change."""
    inventory = Inventory(file)
    machines = inventory.named(only) or list(inventory.machines.values())
    if only_checks and new_host_keys:
        raise UsageError("--check changes nothing, so it cannot accept a new host key")
    if app and remove_app:
        raise UsageError("give --app or --remove-app, not both")
    if inventory.cluster["app"] and not remove_app:
        app = app or Path(inventory.cluster["app"])
    placement = place(app, file) if app else None
    playbook.program()
    for machine in inventory.named(new_host_keys):
        ssh.forget_host_key(inventory, machine)
    # A socket's path in it must be short, and TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="offpath-deploy-", dir="/tmp") as work:
        surveys = _look(inventory, machines)
        options = remove_app, has_workloads, survey.pythons(surveys)
        provisions = Provisions(inventory, app, programs, Path(work), *options)
        changes = provisions.changes(surveys)
        if only_checks:
            return _describe(machines, changes)
        _deliver(inventory, changes, Path(work))
        if later := [it for it in machines if it not in changes]:
            _deliver(inventory, provisions.changes(_look(inventory, later)), Path(work))
    done = f"provisioned {', '.join(machine.name for machine in machines)}"
    if not placement or not set(machines_in(placement)) <= {it.name for it in machines}:
        return done
    service = Service(inventory, inventory.named(machines_in(placement)))
    service.await_ready()
    url = service.status()["url"]
    return f"{done}; " + (f"serving {url}" if url else "running an app with no routes")
