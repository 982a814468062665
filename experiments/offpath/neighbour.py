"""A light tenant's latency beside one that fills the link."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, afresh, load
from offpath.results.samples import Sample

METHOD = """\
Two tenants of equal weight each have an echo client on one worker and a server on the other. The \
victim keeps one small request in flight, and its neighbour many large ones. Each repeat deploys \
every scheduler anew. On one machine the two also share its cores, which these do not schedule."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    given = lab.parameters
    small, large, seconds = given["victim_size"], given["noisy_size"], given["seconds"]
    tenants = {"victim": load.Tenant(small, 8), "noisy": load.Tenant(large, max(given["noise"]))}
    apps = {
        it: load.through_engines(lab.target, it, tenants, scheduler=it)
        for it in given["schedulers"]
    }
    for point in lab.sweep(noise=given["noise"], series=apps):
        reports = apps[point["series"]].run_together(
            {
                "victim": load.Workload.steady(small, 1, seconds),
                "noisy": load.Workload.steady(large, point["noise"], seconds),
            }
        )
        yield point | reports["victim"].as_sample() | {"noisy_rps": reports["noisy"].rps}


EXPERIMENT = Experiment(
    id="offpath/neighbour",
    title="A victim's latency beside a noisy tenant",
    method=METHOD,
    needs=[load.PROGRAM],
    parameters={
        "schedulers": ["dwrr", "fcfs"],
        "noise": [1, 16, 64, 256, 1024],
        "victim_size": 64,
        "noisy_size": 8192,
        "seconds": 1.0,
    },
    quick={"noise": [1, 64, 1024], "seconds": 0.3},
    axes={"noise": "The neighbour's requests in flight"},
    measures={
        "p99_us": "Victim's 99th percentile (µs)",
        "p50_us": "Victim's median (µs)",
        "noisy_rps": "Neighbour's requests a second",
    },
    measure=measure,
)
