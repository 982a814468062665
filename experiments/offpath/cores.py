"""The cores that each data plane spends on the same throughput."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, afresh
from offpath.results.samples import Sample
from offpath.targets import Service, Target

from . import planes

METHOD = f"""\
{planes.METHOD}

Cores are CPU seconds for each second of load, in user and kernel mode, and include waiting that \
does not sleep. The data plane is the gateway and the engines. A sample in which a request failed, \
or less than 95% of those offered were served in time, is left out: its throughput was not equal."""


def _spent(target: Target, service: Service) -> tuple[float, float]:
    plane = [pid for role, pids in service.pids.items() if role != "function" for pid in pids]
    return target.cpu_seconds(plane), target.cpu_seconds(service.pids["function"])


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    for point, service in planes.turns(lab):
        before = _spent(lab.target, service)
        report = planes.offer(lab, service, point)
        after, sample = _spent(lab.target, service), report.as_sample()
        plane, functions = ((b - a) / report.seconds for a, b in zip(before, after, strict=True))
        if not sample["errors"] and sample["rps"] * report.seconds >= 0.95 * report.offered:
            cores = {"cores": plane + functions, "cores_data_plane": plane}
            yield planes.named(point) | cores | {"rps": sample["rps"]}


EXPERIMENT = Experiment(
    id="offpath/cores",
    title="Cores spent at equal throughput",
    method=METHOD,
    needs=planes.NEEDS,
    parameters={"rates": [500, 1000, 2000, 4000, 8000], "seconds": 1.0, "warm_up": 0.3},
    quick={"rates": [500, 2000], "seconds": 0.3, "warm_up": 0.1},
    axes={"rate": "Offered (requests/s)"},
    measures={"cores": "All processes (cores)", "cores_data_plane": "Data plane (cores)"},
    measure=measure,
)
