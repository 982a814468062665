"""Figure 15: three tenants weighted 6:1:2 share a link, first come first served and by DWRR."""

from collections.abc import Iterator
from statistics import fmean

from offpath.lab import Experiment, Lab, Table, afresh
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import Estimate
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples, titles

from . import LINK, PAPER, echo, tenants
from .tenants import Tenant

SCHEDULERS = {"fcfs": "FCFS", "dwrr": "DWRR"}
TENANTS = {
    "tenant1": Tenant(weight=6, joins=0, leaves=240),
    "tenant2": Tenant(weight=1, joins=20, leaves=200, pattern=(2, 2, 1, 1)),
    "tenant3": Tenant(weight=2, joins=90, leaves=150, pattern=(3, 3, 1)),
}
LABELS = {name: f"Tenant {name[-1]}, weight {it.weight}" for name, it in TENANTS.items()}
#: When the first two tenants run, and when all three do.
TWO, THREE = (20, 90), (90, 150)
#: The paper's rates under DWRR, each in the middle of its period.
RATES = [
    Published("tenant1", TWO[0] / 2, 115_000),
    Published("tenant1", fmean(TWO), 90_000),
    Published("tenant2", fmean(TWO), 15_000),
    Published("tenant1", fmean(THREE), 65_000),
    Published("tenant2", fmean(THREE), 11_000),
    Published("tenant3", fmean(THREE), 22_000),
]
SETTLE_S = {"fcfs": 30, "dwrr": tenants.SETTLE_S}
#: The paper says "precisely" and "exactly".
TOLERANCE = 0.05

METHOD = f"""\
{tenants.METHOD}

Tenant 1 is steady. Tenant 2 surges to twice as many requests in flight for 10 s in every 20, and \
tenant 3 to three times as many for 10 s in every 15. The paper does not give its surges' sizes. \
Under FCFS a newcomer waits behind every queued request, so the first {SETTLE_S["fcfs"]} s are not \
judged."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    apps = {it: tenants.deploy(lab, it, TENANTS) for it in lab.parameters["schedulers"]}
    for point in lab.sweep(scheduler=apps):
        yield from (
            {**point, **row} for row in tenants.play(lab, apps[point["scheduler"]], TENANTS)
        )


def _rates(samples: Samples, scheduler: str, period: tuple[int, int]) -> Samples:
    settled = tenants.between(
        samples.where(scheduler=scheduler), *period, SETTLE_S.get(scheduler, SETTLE_S["fcfs"])
    )
    return settled.combined("rps", fmean, keeping=["series"])


def _percent(rates: Samples, tenant: str) -> Estimate:
    pairs = zip(rates.where(series=tenant), rates.combined("rps", sum, keeping=[]), strict=True)
    return estimates.mean([100 * own["rps"] / total["rps"] for own, total in pairs])


def _starvation(rates: Samples) -> Claim:
    text = "FCFS starves tenant 1 once the bursty tenants have joined"
    if rates.where(series="tenant3", rps=0):
        reason = "The link was so slow that tenant 3 left before its requests' turn had come."
        return claims.not_measured(text, "starvation", reason)
    due = 100 * TENANTS["tenant1"].weight / sum(it.weight for it in TENANTS.values())
    note = (
        f"Its share of the link, against half of the {due:.0f}% that its weight is worth. Under "
        "FCFS a share follows the requests in flight, so this depends on the surges' sizes."
    )
    share = _percent(rates, "tenant1")
    return claims.within(text, "starvation", share, at_most=due / 2, unit="%", note=note)


def judge(samples: Samples) -> Iterator[Finding]:
    two, three = (_rates(samples, "dwrr", period) for period in (TWO, THREE))
    for text, rates, tenant in [
        ("With DWRR and two tenants, tenant 1 gets six times what tenant 2 does", two, "tenant1"),
        ("When tenant 3 joins, it gets twice what tenant 2 does", three, "tenant3"),
    ]:
        here = rates.ratio("rps", tenant, "tenant2")
        yield claims.ratio(text, TENANTS[tenant].weight, here, tolerance=TOLERANCE)
    yield _starvation(_rates(samples, "fcfs", THREE))
    still = three.ratio("rps", "tenant1", "tenant2")
    yield claims.check(
        "With three tenants, tenant 1 still gets six times what tenant 2 does",
        still,
        holds=abs(still.value / TENANTS["tenant1"].weight - 1) <= TOLERANCE,
    )


def plot(samples: Samples) -> Figure:
    paper = {("dwrr", echo.RATE): RATES}
    rows = [
        [
            Panel(
                title,
                samples.where(scheduler=scheduler),
                tenants.TIME,
                measure,
                "time",
                paper=paper.get((scheduler, measure), ()),
            )
            for scheduler, title in titles(samples, "scheduler", SCHEDULERS).items()
        ]
        for measure in (echo.RATE, tenants.SHARE)
    ]
    return plots.panel_grid(rows, LABELS, share_y=True)


def tabulate(samples: Samples) -> Table:
    rows = [
        [f"{title}, {period[0]} to {period[1]} s"]
        + [
            _percent(_rates(samples, scheduler, period), name).describe("%")
            if tenant.demand(period[0])
            else "absent"
            for name, tenant in TENANTS.items()
        ]
        for scheduler, title in titles(samples, "scheduler", SCHEDULERS).items()
        for period in (TWO, THREE)
    ]
    return Table("Shares of the link", ["", *LABELS.values()], rows)


EXPERIMENT = Experiment(
    id="nadino/fig15",
    title="Weighted sharing among three tenants",
    source=f"{PAPER}, §4.2.",
    link=LINK,
    caption="Three tenants come and go on one link, with no scheduler (left) and with DWRR.",
    revision=2,
    method=METHOD,
    targets=echo.TARGETS,
    needs=["offpath-load"],
    parameters={
        "schedulers": list(SCHEDULERS),
        "size": 8192,
        "in_flight": 1024,
        "seconds": 6,
        "repeats": 6,
        "emulated": {"size": 1024, "in_flight": 576, "seconds": 60, "repeats": 3},
    },
    quick={
        "seconds": 3.6,
        "repeats": 5,
        "emulated": {"size": 1024, "in_flight": 576, "seconds": 21, "repeats": 2},
    },
    axes=dict([tenants.TIME]) | {"scheduler": "Scheduler"},
    measures=dict([echo.RATE, tenants.SHARE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
