"""Where a request's time goes."""

from collections.abc import Iterator
from statistics import fmean

from offpath.base.errors import OffpathError
from offpath.base.traces import HOPS
from offpath.lab import Experiment, Lab, afresh
from offpath.results.samples import Sample

from . import planes

METHOD = f"""\
{planes.METHOD}

A share of the requests is traced. A bar is their mean time in hops of one kind, along the calls \
that the response waited for. A hop includes the wait for its process to get a core. Between \
machines, the way there is taken to last as long as the way back."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    for point, service in planes.turns(lab, lab.parameters["share"]):
        earlier = max((it.unix_ns for it in lab.target.traces(point["series"])), default=0)
        planes.offer(lab, service, point)
        traces = [it for it in lab.target.traces(point["series"]) if it.unix_ns > earlier]
        if not (times := [it.time_by_kind() for it in traces if it.status == 200]):
            raise OffpathError("no request was traced; raise `share` or `seconds`")
        for kind in HOPS:
            mean = fmean(it[kind] for it in times) / 1e3
            yield planes.named(point) | {"hop": kind, "time_us": mean, "traces": len(times)}


EXPERIMENT = Experiment(
    id="offpath/hops",
    title="Where a request's time goes",
    method=METHOD,
    needs=planes.NEEDS,
    parameters={"rates": [1000], "share": 0.1, "seconds": 1.0, "warm_up": 0.3},
    quick={"seconds": 0.3, "warm_up": 0.1},
    axes={"hop": "Hop"},
    measures={"time_us": "Mean time of a request (µs)"},
    measure=measure,
)
