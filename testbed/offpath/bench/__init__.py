"""`offpath bench`: our paths beside their peers, as ratios from interleaved samples of one run."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from offpath.base.errors import UsageError
from offpath.base.progress import progress
from offpath.bench import unmodified
from offpath.bench.calls import engines, roundtrip
from offpath.bench.elastic import starts
from offpath.bench.growth import growth
from offpath.bench.hellos import python
from offpath.bench.hetero_socket import connections, sockperf
from offpath.bench.nightcore import find, nightcore
from offpath.bench.packets import cores, image, lambdas
from offpath.bench.result import Result
from offpath.bench.serving import boutique, echo, idle, overload
from offpath.lab import Lab
from offpath.targets import Local

__all__ = ["BENCHMARKS", "Result", "parts", "run"]

PARAMETERS = {"repeats": 15, "seconds": 1.0}
QUICK = {"repeats": 2, "seconds": 0.2}
PARTS = {
    "roundtrip": ["bench"],
    "sockperf": ["sockperf"],
    "redis": ["programs"],
    "memcached": ["memcached"],
    "postgres": ["postgres"],
    "node": ["programs"],
    "lambdas": ["lambdas", "dpdk"],
    "python": ["asgi"],
    "image": ["lambdas", "dpdk", "memcached"],
    "cores": ["lambdas"],
    "starts": ["containers"],
}

BENCHMARKS = {
    it.__name__: it
    for it in (
        boutique,
        echo,
        python,
        nightcore,
        growth,
        engines,
        roundtrip,
        idle,
        overload,
        sockperf,
        connections,
        *unmodified.BENCHMARKS,
        lambdas,
        image,
        cores,
        starts,
    )
}


def _chosen(names: Sequence[str], build: Path | None) -> list[str]:
    if unknown := [name for name in names if name.lower() not in BENCHMARKS]:
        raise UsageError(f"there is no benchmark {unknown[0]!r}; there are {', '.join(BENCHMARKS)}")
    usual = [it for it in BENCHMARKS if build or it != "nightcore"]
    chosen = list(dict.fromkeys(map(str.lower, names or usual)))
    if "nightcore" in chosen:
        find(build)
    return chosen


def parts(names: Sequence[str], build: Path | None = None) -> list[str]:
    """The prerequisites of these benchmarks, besides the stack and the tools."""
    return [part for name in _chosen(names, build) for part in PARTS.get(name, [])]


def run(names: Sequence[str], quick: bool, build: Path | None = None) -> list[Result]:
    """`build` is Nightcore's."""
    results: list[Result] = []
    for name in _chosen(names, build):
        with (
            tempfile.TemporaryDirectory() as logs,
            Local(Path(logs)) as target,
            progress(name) as tell,
        ):
            lab = Lab(target, {**(QUICK if quick else PARAMETERS), "nightcore": build}, 1, tell)
            found = list(lab.watch.over(target, BENCHMARKS[name](lab)))
        results += [replace(it, disturbed=lab.watch.is_disturbed()) for it in found]
    return results
