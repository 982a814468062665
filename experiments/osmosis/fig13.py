"""Figure 13: the IO mix's kernel completion times, for two fragment sizes."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, curves, estimates
from offpath.results.claims import Finding
from offpath.results.curves import Curves
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, mixtures, model

SETUPS = {"none": model.REFERENCE, "coarse": model.osmosis(512), "fine": model.osmosis(64)}
SERIES = {"none": "No management", "coarse": "512 B fragments", "fine": "64 B fragments"}
FRAGMENTED = ("coarse", "fine")
CYCLES, PERCENTILE = ("cycles", "Completion time (cycles)"), ("percentile", "Percentile")

METHOD = f"""\
{mixtures.METHOD} Here all four send as many packets, in random order and at line rate, so that \
they overlap throughout. The paper uses Figure 12's flows. With ours from that figure the victims \
send most packets after the read congestor is done, and their medians do not improve at all.

A kernel's completion time is for how long it holds its PU."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    tenants = mixtures.with_equal_packets("io", lab.parameters["packets"])
    for point in lab.sweep(series=SERIES):
        reports = simulator.run(point["repeat"], tenants, nic=SETUPS[point["series"]])
        for name, report in reports.items():
            for percentile, cycles in list(enumerate(report["service"]["percentiles"]))[::2]:
                yield point | {"tenant": name, "percentile": percentile, "cycles": cycles}


def judge(samples: Samples) -> Iterator[Finding]:
    medians = samples.where(percentile=50)
    victims, congestors = (
        [medians.where(tenant=f"{kind}-{role}") for kind in ("read", "write")]
        for role in ("victim", "congestor")
    )
    yield claims.ratio(
        "Both victims' kernels complete sooner",
        5,
        estimates.extreme(min, [it.ratios("cycles", "none", "fine") for it in victims]),
        "The median of the victim that gains less, with 64-byte fragments. The host's write engine "
        "is faster than the ingress link, so even unmanaged a write waits behind only about one "
        "large one. With Figure 12's flows there is no gain.",
    )
    slowdowns = [rows.ratios("cycles", it, "none") for rows in congestors for it in FRAGMENTED]
    yield claims.ratio(
        "Congestors' kernels take longer, at worst",
        8,
        estimates.extreme(max, slowdowns),
        "Medians, with the worse fragment size. At 64 bytes the assumed handshake leaves an engine "
        "a third of its rate, so the write congestor goes from no queue to one as long as its "
        "share of PUs.",
    )
    for rows in victims:
        [tenant], gain = rows.distinct("tenant"), rows.ratio("cycles", "none", "fine")
        text = f"{mixtures.label(tenant)}: more than fivefold sooner with 64-byte fragments"
        yield claims.check(text, gain, holds=gain.value > 5)


def plot(samples: Samples) -> Figure:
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
    link=LINK,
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
    caption="The distribution of each tenant's kernel completion times, in the first repeat.",
    tabulate=tabulate,
)
