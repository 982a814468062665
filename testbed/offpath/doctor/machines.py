"""The checks of one machine by itself."""

import inspect
import json
import re
import time
from collections.abc import Iterator
from typing import Any

from offpath.base.inventory import Inventory, Machine
from offpath.doctor import facts
from offpath.doctor.findings import Finding, trouble
from offpath.provision.deploy.changes import CLOCK_TOLERANCE_S
from offpath.provision.deploy.settings import HUGE_PAGE
from offpath.targets.inventory.link import Link

Facts = dict[str, Any]
DEPLOY = "run `offpath deploy`"
PROGRAMS = ["offpathd", "offpath-load", "ip", "setpriv", "taskset"]
PROGRAMS_BY_ROLE = {
    "worker": ["nginx", "offpath-boutique", "offpath-echo", "offpath-verbs", "runc"],
    "ingress": ["nginx"],
    "client": ["wrk"],
}
#: More than the pools of any experiment.
LOCKED_BYTES = 8 << 30


def gather(inventory: Inventory, machine: Machine, link: Link) -> Facts:
    duties = [*machine.roles, *["client"] * (machine is inventory.client)]
    programs = {*PROGRAMS, *(name for it in duties for name in PROGRAMS_BY_ROLE.get(it, []))}
    rshim = (machine.table.get("dpu") or {}).get("rshim") or ""
    script = link.call("write", "facts.py", inspect.getsource(facts))
    command = ["python3", "-I", script, machine.ip("fabric") or "", rshim, *sorted(programs)]
    found: Facts = json.loads(link.call("run", command))
    before, theirs, after = time.time(), link.call("clock"), time.time()
    return found | {"clock_ahead_s": theirs - (before + after) / 2}


def _system(machine: Machine, found: Facts, fabric: str) -> Iterator[tuple[str, bool, str, str]]:
    """Each check's name, whether it passed, what was found, and the cure."""
    missing = ", ".join(found["missing"])
    yield "tools", not missing, f"it lacks {missing}" if missing else "all are here", DEPLOY
    if "worker" in machine.roles:
        how = "imports" if found["imports"] else "cannot import"
        detail = f"Python {found['python']} {how} the function library"
        yield "python", found["imports"], detail, f"install Python 3.10 or later, and {DEPLOY}"
    ahead = found["clock_ahead_s"]
    detail = f"{ahead:+.1f} s from this machine's, on {found['clocksource']}"
    cure = DEPLOY if machine.host else "give it a time server"
    yield "clock", abs(ahead) <= CLOCK_TOLERANCE_S, detail, cure
    pages, wanted = found["hugepages"], machine.table["hugepages"] // HUGE_PAGE
    detail = f"{pages['nr']} of 2 MiB, {pages['free']} free; the inventory asks for {wanted}"
    yield "huge pages", pages["nr"] >= wanted, detail, f"{DEPLOY}, after a reboot if that fails"
    limit = found["locked_bytes"]
    detail = "no limit" if limit < 0 else f"at most {limit >> 10} KiB"
    needs_none = not machine.serves or fabric == "tcp"
    cure = "set `memlock` to `unlimited` for root in /etc/security/limits.conf"
    yield "locked memory", needs_none or not 0 <= limit < LOCKED_BYTES, detail, cure
    if port := machine.ports.get("fabric"):
        detail = f"{port['address']} is on {found['interface'] or 'no interface'}"
        detail += f", with an MTU of {found['mtu']}" if found["interface"] else ""
        is_right = bool(found["interface"]) and all(
            port[it] in (None, found[it]) for it in ("interface", "mtu")
        )
        yield (
            "fabric port",
            is_right,
            detail,
            f"check `fabric.interface` with `ip link`, and {DEPLOY}",
        )


def _card(machine: Machine, found: Facts) -> Iterator[tuple[str, bool, str, str]]:
    dpu = machine.table if machine.host else machine.table["dpu"]
    if not dpu or dpu["model"] == "virtual":
        return
    if machine.host:
        modes = found["switch_modes"]
        detail = f"its switch is in mode {', '.join(filter(None, modes)) or 'none'}"
        cure = "put the card in DPU mode, and see `journalctl -u offpath-switchdev`"
        yield "card mode", "switchdev" in modes, detail, cure
    elif mode := re.search(r"^BF_MODE +(.*)", found["rshim"], re.MULTILINE):
        cure = "run `mlxconfig -d DEVICE set INTERNAL_CPU_OFFLOAD_ENGINE=0`, and cycle the power"
        yield "card mode", mode[1] != "NIC mode", f"its rshim reports {mode[1]}", cure


def judge(inventory: Inventory, machine: Machine, found: Facts) -> Iterator[Finding]:
    name, probe, fabric = machine.name, found["probe"], inventory.cluster["fabric"]
    for check, has_passed, detail, cure in [
        *_system(machine, found, fabric),
        *_card(machine, found),
    ]:
        yield (
            Finding(name, check, "ok", detail)
            if has_passed
            else Finding(name, check, "FAILED", detail, cure)
        )
    if not machine.serves or "fabric" not in machine.ports:
        return
    if probe["verbs"]:
        yield trouble(
            name, "RDMA device", probe["verbs"], DEPLOY, "absent" if fabric == "tcp" else "FAILED"
        )
    else:
        card = found["card"]
        what = f"{card['driver']}, board {card['board_id']}, firmware {card['fw_ver']}"
        yield Finding(
            name,
            "RDMA device",
            "ok",
            f"{probe['rdma_device']}: {what if card['driver'] else 'in software'}",
        )
    if fabric == "doca" and (machine.host or machine.table["dpu"]):
        for check, key in {"DOCA": "doca", "alias keys": "alias_keys"}.items():
            yield (
                trouble(name, check, probe[key], "", "absent")
                if probe[key]
                else Finding(name, check, "ok", "it is here")
            )
