"""Boutique's latency against the offered load, on each data plane."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, afresh
from offpath.results.samples import Sample

from . import planes


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    for point, service in planes.turns(lab):
        yield planes.named(point) | planes.offer(lab, service, point).as_sample()


EXPERIMENT = Experiment(
    id="offpath/latency",
    title="Boutique's latency against offered load",
    method=planes.METHOD,
    needs=planes.NEEDS,
    parameters={"rates": [500, 1000, 2000, 4000, 8000, 16000], "seconds": 1.0, "warm_up": 0.3},
    quick={"rates": [500, 2000, 8000], "seconds": 0.3, "warm_up": 0.1},
    axes={"rate": "Offered (requests/s)"},
    measures={"p99_ms": "99th percentile (ms)", "p50_ms": "Median (ms)", "rps": "Served a second"},
    measure=measure,
)
