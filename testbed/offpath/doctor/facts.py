"""Sent to a machine, where it prints what that has as JSON. It may use only Python 3.10's library.

Its arguments are the machine's address on the fabric and its rshim, either of which may be empty,
and then the programs to look for.
"""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def _output(*command: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, errors="replace", timeout=30).stdout
    return ""


def _card(name: str) -> dict[str, str]:
    device = Path("/sys/class/infiniband", name)
    driver = device / "device/driver"
    found = {it: _read(device / it) for it in ("fw_ver", "board_id", "hca_type")}
    return found | {"driver": driver.resolve().name if driver.exists() else ""}


def _switch_modes() -> list[str]:
    """Of each of a DPU's ports."""
    names = [it.rstrip(":") for it in _output("devlink", "dev", "show").split() if it[:4] == "pci/"]
    said = [_output("devlink", "dev", "eswitch", "show", it) for it in names]
    return [it.partition(" mode ")[2].partition(" ")[0].strip() for it in said]


def gather(ip: str, rshim: str, programs: list[str]) -> dict[str, Any]:
    probe = json.loads(_output("offpathd", "probe"))
    words = _output("ip", "-oneline", "address", "show", "to", ip).split() if ip else []
    interface = words[1] if words else ""
    pages = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
    trial = "import offpath.function.native; print('ok')"
    return {
        "probe": probe,
        "missing": [it for it in programs if not shutil.which(it)],
        "python": sys.version.split()[0],
        "imports": _output("python3", "-c", trial).strip() == "ok",
        "clocksource": _read(
            Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")
        ),
        "hugepages": {it: int(_read(pages / f"{it}_hugepages") or 0) for it in ("nr", "free")},
        "locked_bytes": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "interface": interface,
        "mtu": int(_read(Path("/sys/class/net", interface, "mtu")) or 0),
        "card": _card(probe["rdma_device"]) if probe["rdma_device"] else None,
        "switch_modes": _switch_modes(),
        "rshim": _read(Path(rshim, "misc")) if rshim else "",
    }


if __name__ == "__main__":
    print(json.dumps(gather(sys.argv[1], sys.argv[2], sys.argv[3:])))
