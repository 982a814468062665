"""Figure 13: the IO mix's kernel completion times, for two fragment sizes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import claims, curves
from offpath.results.claims import Claim
from offpath.results.curves import Curves
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import PAPER, mixtures, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETUPS = {"none": model.REFERENCE, "coarse": model.osmosis(512), "fine": model.osmosis(64)}
SERIES = {"none": "No management", "coarse": "512 B fragments", "fine": "64 B fragments"}
FRAGMENTED = ("coarse", "fine")
CYCLES, PERCENTILE = ("cycles", "Completion time (cycles)"), ("percentile", "Percentile")
NO_QUEUE = (
    " The host's write engine is faster than the ingress link, so even unmanaged the victim waits "
    "behind only about one large write."
)

METHOD = f"""\
{mixtures.METHOD} Here all four send as many packets, in random order and at line rate, so that \
they overlap throughout. Figure 12's victims send most of theirs after the read congestor is done, \
and their medians do not improve at all.

A kernel's completion time is for how long it holds its PU. The figure shows the first repeat."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    tenants = mixtures.with_equal_packets("io", lab.parameters["packets"])
    for point in lab.sweep(series=SERIES):
        reports = simulator.run(point["repeat"], tenants, nic=SETUPS[point["series"]])
        for name, report in reports.items():
            for percentile, cycles in list(enumerate(report["service"]["percentiles"]))[::2]:
                yield point | {"tenant": name, "percentile": percentile, "cycles": cycles}


def judge(samples: Samples) -> Iterator[Claim]:
    medians = samples.where(percentile=50)
    for kind in ("read", "write"):
        victim = medians.where(tenant=f"{kind}-victim")
        yield claims.within(
            f"The {kind} victim's kernels complete sooner",
            "more than fivefold",
            max((victim.ratio("cycles", "none", it) for it in FRAGMENTED), key=lambda it: it.value),
            at_least=5,
            unit="×",
            note="Medians, with the better fragment size." + NO_QUEUE * (kind == "write"),
        )
    congestors = [medians.where(tenant=f"{kind}-congestor") for kind in ("read", "write")]
    slowdowns = [rows.ratio("cycles", it, "none") for rows in congestors for it in FRAGMENTED]
    yield claims.ratio(
        "Congestors' kernels take longer, by up to",
        8,
        max(slowdowns, key=lambda it: it.value),
        "Medians, with the worse fragment size. At 64 bytes handshakes leave an engine a third of "
        "its rate, so the write congestor goes from no queue to one as long as its share of PUs.",
    )


def plot(samples: Samples) -> "Figure":
    panels = [
        Curves(mixtures.label(it), samples.where(tenant=it, repeat=0), CYCLES, PERCENTILE, True)
        for it in mixtures.MIXES["io"]
    ]
    figure = curves.grid([panels[:2], panels[2:]], SERIES)
    times = samples.distinct("cycles")
    for axes in figure.axes:
        axes.set_xlim(0.8 * times[0], 1.25 * times[-1])
    return figure


def tabulate(samples: Samples) -> Table:
    def median(tenant: str, series: str) -> str:
        rows = samples.where(tenant=tenant, series=series, percentile=50)
        return significant(rows.mean("cycles").value)

    tenants = mixtures.MIXES["io"]
    rows = [[mixtures.label(it), *(median(it, series) for series in SERIES)] for it in tenants]
    return Table("Median completion time (cycles)", ["Tenant", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig13",
    title="Kernel completion times in the IO mix",
    source=f"{PAPER}, §6.4.",
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"packets": 4000, "repeats": 9},
    quick={"repeats": 3},
    axes=dict([PERCENTILE]),
    measures=dict([CYCLES]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
