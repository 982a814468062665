"""Table 2: throughput when three web servers take turns."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, lambdas
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, backends, contention, gains
from .contention import ALONE, BARE_METAL, LAMBDAS, SERIES, TOGETHER

RATE = ("rps", "Requests a second")
PAPERS = {"lambda": 58_000, "python-all": 950, "python": 520}
PAPER_GAIN = (55, 100)
#: What the paper's bare metal loses to taking turns, and its lambdas do not.
PAPER_LOSS = 0.09


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    for point, report in contention.reports(lab):
        yield point | {"rps": report.rps}


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    def slowdown(*series: str) -> Estimate:
        own = Samples(it for it in samples if it["series"] in series)
        return own.ratio("rps", ALONE, TOGETHER, by="lambdas")

    three = samples.where(lambdas=TOGETHER)
    yield gains.claim(
        "Three in turn: lambdas serve more than bare metal",
        PAPER_GAIN,
        {label: gains.over(series, three, "rps") for series, label in BARE_METAL.items()},
        "The range is from the paper's text. Its table gives 61× and 112×.",
    )
    yield claims.ratio(
        "One lambda alone serves as many as three in turn",
        1,
        slowdown("lambda"),
        "The bound is the change that the paper calls significant for bare metal.",
        tolerance=PAPER_LOSS,
    )
    yield claims.ratio(
        "On bare metal, one alone serves more than three in turn",
        1 + PAPER_LOSS,
        slowdown(*BARE_METAL),
        "Threads here belong to connections, so a change of lambda costs no context switch.",
    )
    yield from gains.over_native({"Three in turn": three}, "rps", "throughput")


def plot(samples: Samples) -> Figure:
    groups = ("lambdas", {ALONE: "One web server", TOGETHER: "Three in turn"})
    paper = [plots.Published(series, TOGETHER, rate) for series, rate in PAPERS.items()]
    bars = plots.Bars("Throughput", samples, groups, RATE, log_y=True, paper=paper)
    return plots.bar_grid([[bars]], SERIES)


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
    link=LINK,
    caption="Throughput of one web server alone and of three in turn, beside the paper's table.",
    revision=2,
    method=contention.METHOD,
    needs=contention.NEEDS,
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={"seconds": 0.5, "rounds": 6, "repeats": 8, "emulated": backends.EMULATED},
    quick={"seconds": 0.15, "rounds": 4, "repeats": 7},
    axes=dict([LAMBDAS]),
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
