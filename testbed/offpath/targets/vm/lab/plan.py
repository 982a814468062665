"""The lab's machines and cables, and the inventory that describes them."""

import hashlib
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from offpath.targets.vm import windows
from offpath.targets.vm.hardware import FABRIC_MTU

ROLES = {"left": ["worker", "ingress"], "right": ["worker", "client"]}
#: Each tenant of each app takes one.
WINDOWS = 4
GATEWAY_PORT = 8080
INVENTORY, IDENTITY, SOCKET, LOCK = "inventory.toml", "id", "lab.sock", "lab.lock"


def _tag(folder: Path) -> bytes:
    """Tells this lab from others on the machine."""
    return hashlib.sha256(bytes(folder)).digest()


def _port(interface: str, last: int) -> dict[str, Any]:
    return {"interface": interface, "address": f"198.51.100.{last}/24", "mtu": FABRIC_MTU}


def inventory(folder: Path, key: str) -> dict[str, Any]:
    """Interfaces are named after their slots. A server's first is for management."""
    tag, nodes = _tag(folder), {}
    with ExitStack() as held:
        for number, (name, roles) in enumerate(ROLES.items(), start=1):
            ip = f"127.{tag[0] % 254 + 1}.{tag[1]}.{10 + number}"
            dpu = {
                "model": "virtual",
                "fabric": _port("enp0s1", 20 + number),
                "link": {"interface": "enp0s3"},
                "rshim": str(folder / f"{name}-dpu"),
                "windows": [f"/dev/offpath/{windows.uuid(it)}" for it in range(WINDOWS)],
            }
            nodes[name] = {
                "roles": roles,
                "address": ip,
                "ssh_port": held.enter_context(socket.create_server((ip, 0))).getsockname()[1],
                "fabric": _port("enp0s2", 10 + number),
                "dpu": dpu,
            }
    return {
        "cluster": {"name": f"vm-{tag[:4].hex()}", "fabric": "verbs"},
        "ssh": {"keys": [key], "identity": str(folder / IDENTITY), "config": "/dev/null"},
        "nodes": nodes,
    }
