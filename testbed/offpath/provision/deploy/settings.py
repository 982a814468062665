"""The files of settings that a machine should have, by path."""

import re

from offpath.base.inventory import NETNS_PORT, Inventory, Machine, Table, host_and_port
from offpath.provision.deploy.survey import Survey
from offpath.provision.image import payload

HUGE_PAGE = 2 << 20
PORTS = "/etc/systemd/network/"
RULES = "/etc/udev/rules.d/"
#: Those that are removed from a machine which should not have them.
OURS = re.compile(
    r"/etc/(systemd/network/\d\d-offpath-(fabric|external|link)\.network"
    r"|(sysctl|tmpfiles)\.d/(90-)?offpath-hugepages\.conf"
    r"|udev/rules\.d/72-offpath-representors\.rules)"
)
_USUAL_MTU = 1500


def _port(port: Table) -> str:
    mtu = f"MTUBytes={port['mtu']}\n" if port["mtu"] else ""
    return f"""\
# Written by `offpath deploy`, from the inventory.
[Match]
Name={port["interface"]}

[Link]
RequiredForOnline=no
{mtu}
[Network]
Address={port["address"]}
# A host's port has no carrier until its DPU is up.
ConfigureWithoutCarrier=yes
"""


def _lines(*lines: str) -> str:
    return "".join(f"{it}\n" for it in lines)


def for_the_service(inventory: Inventory, machine: Machine, found: Survey) -> dict[str, str]:
    """The app starts again when one of these changes."""
    address = _lines(f"OFFPATH_ADDRESS={found.ssh_ip}", *machine.assignments)
    return {
        "/etc/offpath/inventory.toml": inventory.as_toml(),
        "/etc/offpath/machine": _lines(machine.name),
        "/etc/offpath/address.env": address,
    }


def _for_a_stock_card(machine: Machine) -> dict[str, str]:
    units = payload.units()
    files = {"/etc/systemd/system/offpath.service.d/root.conf": units / "bluefield/root.conf"}
    if (machine.ports["fabric"]["mtu"] or 0) > _USUAL_MTU:
        files[f"{RULES}72-offpath-representors.rules"] = units / "72-offpath-representors.rules"
    return {path: source.read_text(encoding="utf-8") for path, source in files.items()}


def wanted(inventory: Inventory, machine: Machine, found: Survey) -> dict[str, str]:
    files = for_the_service(inventory, machine, found)
    if machine.roles != ["client"]:
        # A node with no DPU has a daemon too, which finds none there.
        dpu = machine if machine.host else inventory.dpu_of(machine)
        link = host_and_port((dpu and dpu.ip("fabric")) or "127.0.0.1", NETNS_PORT)
        files["/etc/offpath/netns-link"] = _lines(link)
    # A NixOS system that was built for this node has its name, ports and hugepages already.
    if found.has("built_in"):
        return {k: v for k, v in files.items() if not k.endswith(("/inventory.toml", "/machine"))}
    # The first file that matches a port is taken, and netplan's begin with 10.
    ports = {name: it for name, it in machine.ports.items() if it["interface"]}
    files |= {f"{PORTS}05-offpath-{name}.network": _port(it) for name, it in ports.items()}
    if pages := machine.table["hugepages"] // HUGE_PAGE:
        reserve = f"w /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages - - - - {pages}"
        files["/etc/tmpfiles.d/offpath-hugepages.conf"] = _lines(reserve)
    if not found.has("flavour") and machine.table.get("model", "virtual") != "virtual":
        files |= _for_a_stock_card(machine)
    return files
