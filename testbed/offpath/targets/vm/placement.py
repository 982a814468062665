"""What an app asks of the guests. Manifests here are checked, with their defaults filled in."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from offpath.apps import Manifest
from offpath.base.errors import UsageError
from offpath.base.inventory import place
from offpath.targets.local import LOOPBACK
from offpath.targets.target import Place
from offpath.targets.vm import windows
from offpath.targets.vm.cluster import FIRST_PORT, Shape, fabric_address
from offpath.targets.vm.hardware import can_share
from offpath.targets.vm.windows import MIB, SECTION

INGRESS = "ingress"
#: An arm64 board has up to 128 NUMA nodes, and one is the DPU's own memory.
MAX_WINDOWS = 127
#: What a guest takes from this machine before it runs anything.
IDLE_GUEST_MIB = 400
FUNCTION_MIB = 32


def machine_name(place: Place | None) -> str:
    """In the guests' inventory, which takes its workers in the order of their names."""
    return f"vm-{place.node:02}{'-dpu' * (place.side == 'dpu')}" if place else INGRESS


def inventory(devices: Sequence[Sequence[str]], port: int = FIRST_PORT) -> str:
    """The guests, with these windows for each worker. An app takes `port` and the next three."""

    def table(place: Place | None) -> dict[str, Any]:
        return {
            "address": fabric_address(place),
            "fabric": {"address": f"{fabric_address(place)}/24"},
        }

    nodes = {INGRESS: table(None) | {"roles": ["ingress"]}}
    for node, own in enumerate(devices):
        host, dpu = Place(node), Place(node, "dpu")
        card = table(dpu) | {"model": "virtual", "windows": list(own)}
        nodes[machine_name(host)] = table(host) | {"dpu": card}
    # Clients come through QEMU, from this machine's loopback.
    cluster = {"fabric": "verbs", "port": port, "listen": f"{LOOPBACK}:0"}
    return tomli_w.dumps({"cluster": cluster, "nodes": nodes})


def pools(file: Path, manifest: Manifest) -> list[dict[str, int]]:
    """For each worker, the bytes of each tenant's pool, in the order in which they get windows."""
    enough = [f"/dev/dax{it}.0" for it in range(len(manifest["tenants"]))]
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as guests:
        print(inventory([enough] * len(manifest["nodes"])), file=guests, flush=True)
        placed = place(file, Path(guests.name))["nodes"]
    return [
        {it: _size(manifest, it) for it in placed[node]["windows"]} for node in manifest["nodes"]
    ]


def _size(manifest: Manifest, tenant: str) -> int:
    spec = manifest["tenants"][tenant]
    return windows.size_for(spec["buffers"], spec["buffer_size"])


def gateway_node(manifest: Manifest) -> str | None:
    return manifest["gateway"]["node"] if manifest["routes"] else None


def programs(manifest: Manifest) -> list[dict[str, Any]]:
    """The functions that run on hosts."""
    return [it for it in manifest["functions"].values() if "lambda" not in it]


def lambdas(manifest: Manifest) -> list[dict[str, Any]]:
    return [it for it in manifest["functions"].values() if "lambda" in it]


def _folders(manifest: Manifest) -> list[Path]:
    """Where the functions run, and where the programs are that they name by a path."""
    found = set()
    for function in programs(manifest):
        directory, program = Path(function["directory"]), function["command"][0]
        found.add(directory)
        if "/" in program:
            found.add((directory / program).resolve().parent)
    return sorted(filter(can_share, found))


def shape(file: Path, manifest: Manifest, machine_memory: int) -> Shape:
    """A cluster that is just large enough."""
    sizes = (list(it.values()) for it in pools(file, manifest))
    rooms = dict(zip(manifest["nodes"], sizes, strict=True))
    routed = {manifest["functions"][it["function"]]["tenant"] for it in manifest["routes"]}
    rooms[INGRESS] = [_size(manifest, it) for it in routed if gateway_node(manifest) == INGRESS]
    for node in manifest["nodes"]:
        if len(rooms[node]) > MAX_WINDOWS:
            raise UsageError(
                f"node {node} has the pools of {len(rooms[node])} tenants, but a DPU guest has at"
                f" most {MAX_WINDOWS} windows; spread the tenants over more nodes"
            )
    guests = 2 * len(manifest["nodes"]) + bool(rooms[INGRESS])
    need = guests * IDLE_GUEST_MIB + sum(map(sum, rooms.values())) // MIB
    if need > machine_memory // MIB:
        raise UsageError(
            f"the app's {guests} guests and their pools need {need} MiB, but this machine has"
            f" {machine_memory // MIB} MiB; use fewer nodes or smaller pools"
        )
    processes = sum(it.get("scale", {}).get("max", it["replicas"]) for it in programs(manifest))
    # An on-path engine with one-sided writes keeps two more copies of each pool.
    extra = 2 * max(map(sum, rooms.values())) + processes * FUNCTION_MIB * MIB
    # The lambda runtime's pools are in its DPU's own memory.
    extra += sum(_size(manifest, it) for it in {it["tenant"] for it in lambdas(manifest)})
    extra_mib = -(-extra // SECTION) * SECTION // MIB
    return Shape([rooms[node] for node in manifest["nodes"]], extra_mib, _folders(manifest))
