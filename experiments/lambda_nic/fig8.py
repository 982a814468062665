"""Figure 8: the distribution of latencies when three web servers take turns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.samples import Sample, Samples

from . import PAPER, backends, contention, latency
from .contention import ALONE, LAMBDAS, SERIES, SLOWDOWN, TOGETHER
from .latency import LATENCY, MEAN, PERCENTILE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {TOGETHER: "Three web servers in turn", ALONE: "One web server"}


def measure(lab: Lab) -> Iterator[Sample]:
    for point, report in contention.reports(lab):
        yield from latency.rows(point, report)


def judge(samples: Samples) -> Iterator[Claim]:
    means = samples.where(percentile=50)
    gains = backends.gains(means.where(lambdas=TOGETHER), "mean_us")
    note = f"Against the native service it is {gains['native'].describe('×')}."
    for series, cores in (("python", "all cores"), ("python-1", "one core")):
        text = f"The lambdas' mean latency is lower than that of bare metal on {cores}"
        yield claims.ratio(text, (178, 330), gains[series], note)
    yield claims.within(
        "Three lambdas in turn take as long as one alone",
        "no significant change",
        means.where(series="lambda").ratio("mean_us", TOGETHER, ALONE, by="lambdas"),
        at_most=SLOWDOWN,
        unit="×",
    )


def plot(samples: Samples) -> "Figure":
    panels = [
        plots.Distribution(title, samples.where(lambdas=count), LATENCY)
        for count, title in TITLES.items()
    ]
    return plots.distribution_row(panels, SERIES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [str(count), *row]
        for count in TITLES
        for row in latency.summary(samples.where(lambdas=count), SERIES)
    ]
    return Table("Latency in microseconds", ["Lambdas", "Back end", "Mean", "Median", "p99"], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig8",
    title="Latency of three lambdas in turn",
    source=f"{PAPER}, §6.3.2.",
    method=contention.METHOD,
    needs=contention.NEEDS,
    stays_here=True,
    parameters={"seconds": 0.6, "repeats": 8},
    quick={"seconds": 0.12, "repeats": 12},
    axes=dict([PERCENTILE, LAMBDAS]),
    measures=dict([LATENCY, MEAN]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
