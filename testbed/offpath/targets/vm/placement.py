"""What an app asks of the guests. Manifests here are checked, with their defaults filled in."""

from pathlib import Path
from typing import Any

from offpath.apps import Manifest
from offpath.errors import UsageError
from offpath.targets.vm import windows
from offpath.targets.vm.cluster import Shape
from offpath.targets.vm.hardware import can_share
from offpath.targets.vm.windows import MIB, SECTION

INGRESS = "ingress"
#: An arm64 board has up to 128 NUMA nodes, and one is the DPU's own memory.
MAX_WINDOWS = 127
#: What a guest takes from this machine before it runs anything.
IDLE_GUEST_MIB = 400
FUNCTION_MIB = 32


def adapt(manifest: Manifest) -> Manifest:
    """With a fabric and a channel that reach other machines, in place of the defaults."""
    network = dict(manifest["network"])
    for key, default, ours, usable in [
        ("fabric", "soft", "verbs", ["verbs", "tcp"]),
        ("channel", "ring", "tcp", ["tcp"]),
    ]:
        if network[key] == default:
            network[key] = ours
        if network[key] not in usable:
            raise UsageError(
                f"the vm target has no `{network[key]}` {key} between its guests; "
                f"set `network.{key}` to `{ours}`, or leave it out"
            )
    return {**manifest, "network": network}


def gateway_node(manifest: Manifest) -> str | None:
    return manifest["gateway"]["node"] if manifest["routes"] else None


def programs(manifest: Manifest) -> list[dict[str, Any]]:
    """The functions that run on hosts."""
    return [it for it in manifest["functions"].values() if "lambda" not in it]


def lambdas(manifest: Manifest) -> list[dict[str, Any]]:
    return [it for it in manifest["functions"].values() if "lambda" in it]


def pools(manifest: Manifest, node: str) -> dict[str, int]:
    """The bytes of each tenant's pool on `node`."""
    functions = manifest["functions"]
    present = {it["tenant"] for it in programs(manifest) if it["node"] == node}
    if node == gateway_node(manifest):
        present |= {functions[route["function"]]["tenant"] for route in manifest["routes"]}
    return {
        name: windows.size_for(tenant["buffers"], tenant["buffer_size"])
        for name, tenant in manifest["tenants"].items()
        if name in present
    }


def _folders(manifest: Manifest) -> list[Path]:
    """Where the functions run, and where the programs are that they name by a path."""
    found = set()
    for function in programs(manifest):
        directory, program = Path(function["directory"]), function["command"][0]
        found.add(directory)
        if "/" in program:
            found.add((directory / program).resolve().parent)
    return sorted(filter(can_share, found))


def shape(manifest: Manifest, machine_memory: int) -> Shape:
    """A cluster that is just large enough."""
    rooms = {node: list(pools(manifest, node).values()) for node in [*manifest["nodes"], INGRESS]}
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
    tenants = [manifest["tenants"][name] for name in {it["tenant"] for it in lambdas(manifest)}]
    extra += sum(windows.size_for(it["buffers"], it["buffer_size"]) for it in tenants)
    extra_mib = -(-extra // SECTION) * SECTION // MIB
    return Shape([rooms[node] for node in manifest["nodes"]], extra_mib, _folders(manifest))
