"""Figure 13: the IO mix's kernel completion times, for two fragment sizes."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, curves, estimates
from offpath.results.claims import Finding
from offpath.results.curves import Curves
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model, workloads

SETUPS = {"none": model.MIX_REFERENCE, "coarse": model.osmosis(512), "fine": model.osmosis(64)}
SERIES = {"none": "No management", "coarse": "512 B fragments", "fine": "64 B fragments"}
CYCLES, PERCENTILE = ("cycles", "Completion time (cycles)"), ("percentile", "Percentile")

METHOD = f"""\
{model.METHOD}

{workloads.MIX_METHOD} It is the IO mix of Figure 12. The authors' scripts have only the larger \
fragment, so the claims go by that. A kernel's completion time is for how long it holds its \
PU."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(series=SERIES):
        workload = workloads.mix("io", lab.seed * 1000 + point["repeat"], lab.parameters["packets"])
        reports = simulator.replay(point["repeat"], workload, nic=SETUPS[point["series"]])
        for name, report in reports.items():
            for percentile, cycles in list(enumerate(report["service"]["percentiles"]))[::2]:
                yield point | {"tenant": name, "percentile": percentile, "cycles": cycles}


def judge(samples: Samples) -> Iterator[Finding]:
    medians = samples.where(percentile=50)
    victims, congestors = (
        [medians.where(tenant=f"{kind}-{role}") for kind in ("read", "write")]
        for role in ("victim", "congestor")
    )
    unmanaged = medians.where(tenant="write-victim", series="none").mean("cycles").value
    least = samples.where(tenant="write-victim", percentile=0).mean("cycles").value
    yield claims.ratio(
        "Both victims' kernels complete sooner",
        5,
        estimates.extreme(min, [it.ratios("cycles", "none", "coarse") for it in victims]),
        "The median of the victim that gains less, which is the one that writes. Unmanaged it "
        f"takes {unmanaged:.0f} cycles, and with nothing in its way {least:.0f}, so it has less "
        "than fivefold to gain. Why the paper's has more is not known.",
    )
    yield claims.ratio(
        "Congestors' kernels take longer, at worst",
        8,
        estimates.extreme(max, [it.ratios("cycles", "coarse", "none") for it in congestors]),
        "Medians. The write congestor's depends on how its packets happen to bunch in a draw.",
    )
    for rows in victims:
        [tenant], gain = rows.distinct("tenant"), rows.ratio("cycles", "none", "coarse")
        text = f"{workloads.label(tenant)}: more than fivefold sooner"
        yield claims.check(text, gain, holds=gain.value > 5)


def plot(samples: Samples) -> Figure:
    panels = [
        Curves(workloads.label(it), samples.where(tenant=it, repeat=0), CYCLES, PERCENTILE, True)
        for it in workloads.MIXES["io"]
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

    tenants = workloads.MIXES["io"]
    rows = [[workloads.label(it), *(median(it, series) for series in SERIES)] for it in tenants]
    return Table("Median completion time (cycles)", ["Tenant", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig13",
    title="Kernel completion times in the IO mix",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"packets": 500, "repeats": 15},
    quick={"repeats": 5},
    revision=2,
    axes=dict([PERCENTILE]),
    measures=dict([CYCLES]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The distribution of each tenant's kernel completion times, in the first repeat.",
    tabulate=tabulate,
)
