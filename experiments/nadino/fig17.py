"""Figure 17: six tenants of equal weight join one by one, then leave one by one."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, load
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples, jain

from . import PAPER, echo, tenants
from .tenants import Tenant

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COUNT = 6
PERIOD_S = 30
TENANTS = {
    f"tenant{index + 1}": Tenant(
        weight=1, joins=index * PERIOD_S, leaves=(COUNT + index) * PERIOD_S, pattern=[1 + index % 2]
    )
    for index in range(COUNT)
}
LABELS = {name: f"Tenant {name[-1]}" for name in TENANTS}

METHOD = f"""\
{tenants.METHOD}

A tenant joins every {PERIOD_S} s until there are six, and they then leave in the order in which \
they came. Every second one keeps twice as many requests in flight, so that equal shares are the \
scheduler's doing and not the load's."""


def measure(lab: Lab) -> Iterator[Sample]:
    lab = lab.adapted()
    clients = tenants.deploy(lab, "dwrr", TENANTS)
    on_dpu = {"fidelity": lab.target.fidelity} if lab.target.has_dpu else {}
    for point in lab.sweep(scheduler=["dwrr"]):
        yield from ({**point, **on_dpu, **row} for row in tenants.play(lab, clients, TENANTS))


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


def judge(samples: Samples) -> Iterator[Claim]:
    periods = _periods(samples)
    yield claims.within(
        "The tenants that are present get equal shares",
        "similar shares",
        periods.combined("jain", min, keeping=[]).mean("jain"),
        at_least=0.99,
        note="Jain's index, in each repeat's least fair period.",
    )
    totals = periods.combined("rps", fmean, keeping=["tenants"])
    yield claims.ratio(
        "Six tenants are served as much in all as three",
        1,
        totals.ratio("rps", 6, 3, by="tenants"),
        "Each tenant adds two processes, which here take their CPU time from the engines' cores.",
    )
    claim = claims.within(
        "One DPU core sustains that total",
        "110,000/s",
        totals.mean("rps"),
        at_least=110_000,
        unit="/s",
    )
    yield claims.only_on_hardware(samples, "two BlueFields", claim)


def plot(samples: Samples) -> "Figure":
    total = Samples(
        {**row, "series": "total"} for row in samples.combined("rps", sum, keeping=["second"])
    )
    panels = [
        Panel("Each tenant", samples, tenants.TIME, echo.RATE, "time"),
        Panel("Their shares", samples, tenants.TIME, tenants.SHARE, "stack"),
        Panel("All together", total, tenants.TIME, echo.RATE, "time"),
    ]
    return plots.panel_grid([panels], LABELS | {"total": "Total"})


def tabulate(samples: Samples) -> Table:
    periods, rows = _periods(samples), []
    for count in periods.distinct("tenants"):
        own = periods.where(tenants=count)
        total = own.combined("rps", fmean, keeping=[]).mean("rps")
        rows.append([str(count), total.describe(), f"{min(row['jain'] for row in own):.4f}"])
    return Table("By number of tenants", ["Tenants", "Requests a second", "Least Jain index"], rows)


EXPERIMENT = Experiment(
    id="nadino/fig17",
    title="Equal sharing among six tenants",
    source=f"{PAPER}, appendix A.",
    method=METHOD,
    targets=echo.TARGETS,
    parameters={
        "size": 4096,
        "in_flight": 1024,
        "seconds": 11,
        "repeats": 7,
        "emulated": {"size": 1024, "in_flight": 384, "seconds": 110, "repeats": 3},
    },
    quick={
        "seconds": 4.4,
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
