"""Figure 6: the distribution of latencies of each workload, alone on each back end."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.samples import Sample, Samples

from . import PAPER, backends, latency
from .backends import SERIES, WORKLOADS
from .latency import LATENCY, MEAN, PERCENTILE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: How many times lower the paper's mean latency is than a container's, and than bare metal's.
PAPERS = {"web": (880, 30), "kv": (880, 30), "grey": (5, 3)}

METHOD = f"""\
One request is in flight. {backends.METHOD}

{backends.EXTRA}"""


def measure(lab: Lab) -> Iterator[Sample]:
    with backends.Rig(lab, {it: backends.calls(it, lab.seed) for it in WORKLOADS}) as rig:
        rig.start(SERIES)
        for point in lab.sweep(workload=WORKLOADS, series=SERIES):
            yield from latency.rows(point, rig.sample(point["series"], point["workload"], 1))


def judge(samples: Samples) -> Iterator[Claim]:
    for workload, (container, bare_metal) in PAPERS.items():
        name, own = WORKLOADS[workload], samples.where(workload=workload)
        mean = backends.gains(own.where(percentile=50), "mean_us")
        tail = backends.gains(own.where(percentile=99), "latency_us")
        note = f"Against the native service it is {mean['native'].describe('×')}."
        text = f"{name}: a lambda's mean latency is lower than"
        yield claims.ratio(f"{text} a container's", container, mean["container"])
        yield claims.ratio(f"{text} bare metal's", bare_metal, mean["python"], note)
        text = f"{name}: its 99th percentile is lower than bare metal's"
        yield claims.ratio(text, (5, 24), tail["python"])
    text = "These hold with the runtime on a NIC's own cores"
    yield claims.needs_hardware(text, "3–880×", "a BlueField")


def plot(samples: Samples) -> "Figure":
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
    method=METHOD,
    needs=backends.NEEDS,
    stays_here=True,
    parameters={"seconds": 1.0, "repeats": 5},
    quick={"seconds": 0.06, "repeats": 12},
    axes=dict([PERCENTILE, ("workload", "Workload")]),
    measures=dict([LATENCY, MEAN]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
