"""Figure 6: the distribution of latencies of each workload, alone on each back end."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, lambdas
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, backends, gains, latency
from .backends import BASELINES, SERIES, WORKLOADS
from .latency import LATENCY, MEAN, PERCENTILE

#: How many times lower the paper's mean latency is: for the short workloads, and for the image.
PAPERS = {"container": (880, 5), "python": (30, 3)}
PAPER_TAIL = (5, 24)
NOTES = {
    "container": "The paper's container is also behind OpenFaaS and an overlay network.",
    "python": "The key-value lambda reaches memcached through the kernel, as the baselines do.",
}

METHOD = f"""\
One request is in flight. {backends.METHOD}

{backends.EXTRA}"""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    with backends.Rig(lab, {it: backends.calls(it, lab.seed) for it in WORKLOADS}) as rig:
        rig.start(SERIES)
        for point in rig.sweep(workload=WORKLOADS, series=SERIES):
            yield from latency.rows(point, rig.sample(point["series"], point["workload"], 1))


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    def by_workload(percentile: int) -> dict[str, Samples]:
        own = samples.where(percentile=percentile)
        return {label: own.where(workload=name) for name, label in WORKLOADS.items()}

    means = by_workload(50)
    for series, (short, image) in PAPERS.items():
        text = f"mean latency is lower than {BASELINES[series]}'s"
        found = {label: gains.over(series, it, "mean_us") for label, it in means.items()}
        on_image = estimates.geometric_mean(found.pop(WORKLOADS["grey"]))
        yield gains.claim(f"Web and key-value: {text}", (short, short), found, NOTES[series])
        yield claims.ratio(f"Image: {text}", image, on_image)
    tails = {label: gains.over("python", it, "latency_us") for label, it in by_workload(99).items()}
    yield gains.claim("The 99th percentile is lower than bare metal's", PAPER_TAIL, tails)
    yield from gains.over_native(means, "mean_us", "mean latency")


def plot(samples: Samples) -> Figure:
    panels = [
        plots.Distribution(label, samples.where(workload=name), LATENCY)
        for name, label in WORKLOADS.items()
    ]
    return plots.distribution_row(panels, SERIES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [label, *row]
        for name, label in WORKLOADS.items()
        for row in latency.summary(samples.where(workload=name), SERIES)
    ]
    return Table("Latency in microseconds", ["Workload", "Back end", "Mean", "Median", "p99"], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig6",
    title="Latency of one workload in isolation",
    source=f"{PAPER}, §6.3.1.",
    link=LINK,
    caption="Latencies with one request in flight. The paper states only ratios.",
    revision=2,
    method=METHOD,
    needs=backends.NEEDS,
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={"seconds": 1.0, "repeats": 11, "emulated": backends.EMULATED},
    quick={"seconds": 0.15},
    axes=dict([PERCENTILE, ("workload", "Workload")]),
    measures=dict([LATENCY, MEAN]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
