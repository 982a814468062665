"""Figure 17: six tenants of equal weight join one by one, then leave one by one."""

from collections.abc import Iterator
from statistics import fmean

from offpath.lab import Experiment, Lab, Table, afresh
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples, jain

from . import LINK, PAPER, echo, tenants
from .tenants import Tenant

COUNT = 6
PERIOD_S = 30
TENANTS = {
    f"tenant{index + 1}": Tenant(
        weight=1, joins=index * PERIOD_S, leaves=(COUNT + index) * PERIOD_S, pattern=[1 + index % 2]
    )
    for index in range(COUNT)
}
#: The paper's requests a second in all. It sets its engine to this, so it is drawn and not judged.
TOTAL = 110_000
LABELS = {name: f"Tenant {name[-1]}" for name in TENANTS}

METHOD = f"""\
{tenants.METHOD}

A tenant joins every {PERIOD_S} s until there are six, and they then leave in the order in which \
they came. Every second one keeps twice as many requests in flight, so that equal shares are the \
scheduler's doing and not the load's."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    clients = tenants.deploy(lab, "dwrr", TENANTS)
    for point in lab.sweep(scheduler=["dwrr"]):
        for row in tenants.play(lab, clients, TENANTS):
            yield {**point, **row, "fidelity": lab.target.fidelity}


def _periods(samples: Samples) -> Samples:
    """A row for each period and repeat: how many tenants run, their total rate and its fairness."""
    rows = []
    for start in range(0, (2 * COUNT - 1) * PERIOD_S, PERIOD_S):
        present = [name for name, tenant in TENANTS.items() if tenant.demand(start)]
        settled = tenants.between(samples, start, start + PERIOD_S)
        means = settled.combined("rps", fmean, keeping=["series"])
        for repeat in means.distinct("repeat"):
            rates = {row["series"]: row["rps"] for row in means.where(repeat=repeat)}
            found = {"rps": sum(rates.values()), "jain": jain([rates[name] for name in present])}
            rows.append({"repeat": repeat, "tenants": len(present), **found})
    return Samples(rows)


def judge(samples: Samples) -> Iterator[Finding]:
    periods = _periods(samples)
    yield claims.within(
        "The tenants that are present get equal shares",
        "similar shares",
        periods.combined("jain", min, keeping=[]).mean("jain"),
        at_least=0.99,
        note="Jain's index, in each repeat's least fair period.",
    )
    claim = claims.ratio(
        "Six tenants are served as much in all as three",
        1,
        periods.ratio("rps", 6, 3, by="tenants"),
        "Each tenant adds two processes, which here take their CPU time from the engines' cores.",
        tolerance=0.1,
    )
    yield claims.unless_emulated(samples, "real CPUs", claim)
    yield claims.check(
        "Requests a second in all, over the whole timeline",
        periods.mean("rps"),
        "/s",
        f"The paper sets its engine to {TOTAL:,}, on one DPU core.",
    )


def plot(samples: Samples) -> Figure:
    total = Samples(
        {**row, "series": "total"} for row in samples.combined("rps", sum, keeping=["second"])
    )
    paper = [Published("total", None, TOTAL)]
    panels = [
        Panel("Each tenant", samples, tenants.TIME, echo.RATE, "time"),
        Panel("Their shares", samples, tenants.TIME, tenants.SHARE, "stack"),
        Panel("All together", total, tenants.TIME, echo.RATE, "time", paper=paper),
    ]
    return plots.panel_grid([panels], LABELS | {"total": "Total"})


def tabulate(samples: Samples) -> Table:
    periods, rows = _periods(samples), []
    for count in periods.distinct("tenants"):
        own = periods.where(tenants=count)
        total = own.mean("rps")
        rows.append([str(count), total.describe(), f"{min(row['jain'] for row in own):.4f}"])
    return Table("By number of tenants", ["Tenants", "Requests a second", "Least Jain index"], rows)


EXPERIMENT = Experiment(
    id="nadino/fig17",
    title="Equal sharing among six tenants",
    source=f"{PAPER}, appendix A.",
    link=LINK,
    caption="Six tenants of equal weight join one link one by one, and leave in the same order.",
    revision=2,
    method=METHOD,
    targets=echo.TARGETS,
    needs=["offpath-load"],
    parameters={
        "size": 4096,
        "in_flight": 1024,
        "seconds": 11,
        "repeats": 7,
        "emulated": {"size": 1024, "in_flight": 384, "seconds": 110, "repeats": 3},
    },
    quick={
        "seconds": 5.5,
        "repeats": 6,
        "emulated": {"size": 1024, "in_flight": 384, "seconds": 44, "repeats": 2},
    },
    axes=dict([tenants.TIME]),
    measures=dict([echo.RATE, tenants.SHARE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
