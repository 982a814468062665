"""Figure 8: the distribution of latencies when three web servers take turns."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, lambdas
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, backends, contention, gains, latency
from .contention import ALONE, BARE_METAL, LAMBDAS, SERIES, TOGETHER
from .latency import LATENCY, MEAN, PERCENTILE

PAPER_GAIN = (178, 330)


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    for point, report in contention.reports(lab):
        yield from latency.rows(point, report)


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    means = samples.where(percentile=50)
    three = means.where(lambdas=TOGETHER)
    points = {label: gains.over(series, three, "mean_us") for series, label in BARE_METAL.items()}
    yield gains.claim("Three in turn: mean latency is lower than bare metal's", PAPER_GAIN, points)
    yield claims.check(
        "Mean latency of three lambdas in turn, over that of one alone",
        means.where(series="lambda").ratio("mean_us", TOGETHER, ALONE, by="lambdas"),
        note="The paper says this of throughput, and Table 2 scores it.",
    )
    yield from gains.over_native({"Three in turn": three}, "mean_us", "mean latency")


def plot(samples: Samples) -> Figure:
    three = plots.Distribution(
        "Three web servers in turn", samples.where(lambdas=TOGETHER), LATENCY
    )
    return plots.distribution_row([three], SERIES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [str(count), *row]
        for count in (TOGETHER, ALONE)
        for row in latency.summary(samples.where(lambdas=count), SERIES)
    ]
    return Table("Latency in microseconds", ["Lambdas", "Back end", "Mean", "Median", "p99"], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig8",
    title="Latency of three lambdas in turn",
    source=f"{PAPER}, §6.3.2.",
    link=LINK,
    caption="Latencies of three web servers in turn. The paper states only ratios.",
    revision=2,
    method=contention.METHOD,
    needs=contention.NEEDS,
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={"seconds": 1.0, "rounds": 2, "repeats": 8, "emulated": backends.EMULATED},
    quick={"seconds": 0.3, "rounds": 1, "repeats": 6},
    axes=dict([PERCENTILE, LAMBDAS]),
    measures=dict([LATENCY, MEAN]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
