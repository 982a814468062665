"""Figure 7: the throughput of each workload, alone on each back end."""

from collections.abc import Iterable, Iterator

from offpath.lab import Experiment, Lab, Table, afresh, lambdas
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, backends, gains
from .backends import BASELINES, PARALLEL, SERIES, WORKLOADS

RATE = ("rps", "Requests a second")
#: The paper gives one range for both baselines and both loads.
PAPERS = {"Web and key-value": (["web", "kv"], (27, 736)), "Image": (["grey"], (5, 15))}

METHOD = f"""\
One request is in flight, or {PARALLEL}. {backends.METHOD}

{backends.EXTRA}"""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    with backends.Rig(lab, {it: backends.calls(it, lab.seed) for it in WORKLOADS}) as rig:
        rig.start(SERIES)
        loads = lab.parameters["in_flight"]
        for point in rig.sweep(workload=WORKLOADS, in_flight=loads, series=SERIES):
            report = rig.sample(point["series"], point["workload"], point["in_flight"])
            yield point | {"rps": report.rps}


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    def parts(workloads: Iterable[str]) -> dict[str, Samples]:
        return {
            f"{WORKLOADS[it]}, {count} in flight": samples.where(workload=it, in_flight=count)
            for it in workloads
            for count in samples.distinct("in_flight")
        }

    for name, (workloads, paper) in PAPERS.items():
        points = {
            f"{label}, over {baseline}": gains.over(series, own, "rps")
            for label, own in parts(workloads).items()
            for series, baseline in BASELINES.items()
        }
        yield gains.claim(f"{name}: a lambda serves more than either baseline", paper, points)
    yield from gains.over_native(parts(WORKLOADS), "rps", "throughput")


def plot(samples: Samples) -> Figure:
    loads = {it: f"{it} in flight" for it in samples.distinct("in_flight")}
    panels = [
        plots.Bars(label, samples.where(workload=name), ("in_flight", loads), RATE, log_y=True)
        for name, label in WORKLOADS.items()
    ]
    return plots.bar_grid([panels], SERIES)


def tabulate(samples: Samples) -> Table:
    def rates(own: Samples) -> list[str]:
        return [significant(own.where(series=it).mean("rps").value) for it in SERIES]

    rows = [
        [label, str(count), *rates(samples.where(workload=name, in_flight=count))]
        for name, label in WORKLOADS.items()
        for count in samples.distinct("in_flight")
    ]
    return Table("Requests a second", ["Workload", "In flight", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig7",
    title="Throughput of one workload in isolation",
    source=f"{PAPER}, §6.3.1.",
    link=LINK,
    caption="Throughput with one request in flight, and with many. The paper states only ratios.",
    revision=2,
    method=METHOD,
    needs=backends.NEEDS,
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={
        "in_flight": [1, PARALLEL],
        "seconds": 0.8,
        "repeats": 9,
        "emulated": backends.EMULATED | {"in_flight": [1, 4]},
    },
    quick={"seconds": 0.12},
    axes={"in_flight": "Requests in flight", "workload": "Workload"},
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
