"""What an app loses, or gains, as it grows."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from offpath.bench import hellos
from offpath.bench.result import Result, alone, beside
from offpath.bench.serving import throughput
from offpath.lab import Lab, afresh, load
from offpath.results.samples import Sample, Samples
from offpath.targets import Service

REPLICAS, FUNCTIONS, NODES, IN_FLIGHT, REPEATS = 127, 1024, 64, 64, 5
ECHO = {"command": ["offpath-echo"]}
SMALL_POOL = {"buffer_size": 2048, "hugepages": False}


def _nodes(count: int) -> list[str]:
    return [f"worker{it + 1}" for it in range(count)]


def _serve(lab: Lab, name: str, function: dict[str, Any], nodes: int = 1) -> Service:
    functions = {"only": function | {"nodes": _nodes(nodes)}}
    app = {"nodes": _nodes(nodes), "functions": functions}
    return lab.target.deploy(name, app | {"routes": [{"path": "/", "function": "only"}]})


def _replicas(lab: Lab) -> dict[str, Service]:
    many = _serve(lab, "many", ECHO | {"replicas": REPLICAS})
    return {"ours": many, "one replica": _serve(lab, "one", ECHO)}


def _spread(lab: Lab) -> dict[str, Service]:
    slow = hellos.function(lab.target, "slow", "0.01")
    return {"ours": _serve(lab, "four", slow, 4), "one node": _serve(lab, "one", slow)}


@afresh
def _busy_pair(lab: Lab) -> Iterator[Sample]:
    """The tenant has a function on every node, so its credits are divided among them all."""
    pairs = {}
    for series, count in {"ours": NODES, "two nodes": 2}.items():
        app = dict(load.app({load.TENANT: load.Tenant(64, IN_FLIGHT)}))
        app["functions"]["idle"] = ECHO | {"nodes": _nodes(count)}
        app |= {"nodes": _nodes(count), "tenants": {load.TENANT: SMALL_POOL}}
        pairs[series] = load.Clients(lab.target, lab.target.deploy(str(count), app))
    workload = load.Workload.steady(64, IN_FLIGHT, lab.parameters["seconds"])
    for point in lab.sweep(series=pairs):
        yield point | pairs[point["series"]].run(workload).as_sample()


def _descriptors(lab: Lab) -> int:
    nodes = _nodes(-(-FUNCTIONS // REPLICAS))
    functions = {f"f{it}": ECHO | {"node": nodes[it // REPLICAS]} for it in range(FUNCTIONS)}
    app = {"nodes": nodes, "tenants": {"default": SMALL_POOL}, "functions": functions}
    service = lab.target.deploy("wide", app | {"routes": [{"path": "/", "function": "f0"}]})
    pids = {pid for own in service.pids.values() for pid in own}
    count = sum(len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in pids)
    lab.target.stop("wide")
    return count


def growth(lab: Lab) -> Iterator[Result]:
    repeats = min(lab.parameters["repeats"], REPEATS)
    lab = replace(lab, parameters={**lab.parameters, "repeats": repeats})
    crowd = throughput(lab, "/", _replicas)
    yield beside(crowd, "one replica", "growth", at_least=0.7, how=f", with {REPLICAS}")
    pair = Samples(_busy_pair(lab))
    yield beside(pair, "two nodes", "growth", at_least=0.8, how=f", of a busy pair among {NODES}")
    slow = throughput(lab, "/", _spread, clients=16, rest=16 * 0.01)
    yield beside(slow, "one node", "growth", at_least=3.5, how=", of a 10 ms handler on four")
    comparison = f"file descriptors of {FUNCTIONS:,} functions"
    yield alone("growth", comparison, "", [_descriptors(lab) for _ in range(2)], at_most=30_000)
