"""Table 2: throughput when three web servers take turns."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Sample, Samples

from . import PAPER, backends, contention
from .contention import ALONE, LAMBDAS, SERIES, SLOWDOWN, TOGETHER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RATE = ("rps", "Requests a second")
PAPERS = {"lambda": 58_000, "python": 950, "python-1": 520}


def measure(lab: Lab) -> Iterator[Sample]:
    for point, report in contention.reports(lab):
        yield point | {"rps": report.rps}


def judge(samples: Samples) -> Iterator[Claim]:
    def slowdown(series: str) -> Estimate:
        return samples.where(series=series).ratio("rps", ALONE, TOGETHER, by="lambdas")

    gains = backends.gains(samples.where(lambdas=TOGETHER), "rps")
    note = "The paper's ratio is from its table, and its text says 55–100×. Against the native "
    note += f"service it is {gains['native'].describe('×')}."
    for series, cores in (("python", "all cores"), ("python-1", "one core")):
        text = f"The lambdas serve more than bare metal on {cores}"
        yield claims.ratio(text, PAPERS["lambda"] / PAPERS[series], gains[series], note)
    text = "One lambda alone serves no more than three in turn"
    yield claims.within(
        text, "no significant change", slowdown("lambda"), at_most=SLOWDOWN, unit="×"
    )
    text = "On bare metal, one alone serves more than three in turn"
    note = "Threads here belong to connections, so a change of lambda costs no context switch."
    yield claims.within(text, "9%", slowdown("python"), at_least=SLOWDOWN, unit="×", note=note)


def plot(samples: Samples) -> "Figure":
    groups = ("lambdas", {ALONE: "One web server", TOGETHER: "Three in turn"})
    return plots.bar_grid([[plots.Bars("Throughput", samples, groups, RATE, log_y=True)]], SERIES)


def tabulate(samples: Samples) -> Table:
    def rate(series: str, count: int) -> str:
        return significant(samples.where(series=series, lambdas=count).mean("rps").value)

    rows = [
        [label, rate(it, ALONE), rate(it, TOGETHER), f"{PAPERS[it]:,}" if it in PAPERS else ""]
        for it, label in SERIES.items()
    ]
    return Table("Requests a second", ["", "One", "Three in turn", "Three, in the paper"], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/table2",
    title="Throughput of three lambdas in turn",
    source=f"{PAPER}, §6.3.2.",
    method=contention.METHOD,
    needs=contention.NEEDS,
    stays_here=True,
    parameters={"seconds": 0.6, "repeats": 8},
    quick={"seconds": 0.12, "repeats": 16},
    axes=dict([LAMBDAS]),
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
