"""Figure 11: what management costs a workload that has the NIC to itself."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Bars, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, measures, model, workloads

SETUPS = {"reference": model.REFERENCE, "osmosis": model.osmosis()}
SERIES = {"reference": "No management", "osmosis": "OSMOSIS"}
RATE = ("mpps", "Mpps")
RELATIVE = ("relative", "Relative throughput")
#: The ends of the paper's ranges of relative throughput.
COMPUTE_RANGE, IO_RANGE = (0.97, 1.03), (0.77, 0.98)
PEAKS = {"aggregate": 310, "io-write": 332}

METHOD = f"""\
{model.METHOD}

As in the authors' scripts, one tenant gets 100 packets at line rate. Throughput counts from the \
first kernel's start to the last one's end. OSMOSIS has WLBVT, and fragments of 512 bytes: for \
sends in hardware, and for host DMA in the kernel."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(kernel=workloads.KERNELS, size=lab.parameters["sizes"], series=SERIES):
        workload = workloads.alone(point["kernel"], point["size"], lab.parameters["packets"])
        journeys = simulator.journeys(point["repeat"], workload, SETUPS[point["series"]])
        yield point | {"mpps": measures.mpps(journeys)}


def _relative(samples: Samples) -> Samples:
    """The managed series' samples, each with its throughput over that with no management."""
    return Samples(
        {**row, "relative": row["mpps"] / reference["mpps"]}
        for point in samples.split("kernel", "size", "repeat")
        for reference in point.where(series="reference")
        for row in point
        if row is not reference
    )


def judge(samples: Samples) -> Iterator[Finding]:
    def worst(series: str, kernels: dict[str, str]) -> Estimate:
        rows = [row for row in _relative(samples).where(series=series) if row["kernel"] in kernels]
        return model.extreme(min, rows, "relative", "kernel", "size")

    def peak(kernel: str) -> Estimate:
        return model.extreme(max, samples.where(kernel=kernel, series="osmosis"), "mpps", "size")

    yield claims.ratio(
        "Management lowers IO kernels' throughput, at worst",
        IO_RANGE[0],
        worst("osmosis", workloads.IO),
        f"The paper's overheads are 2–23%. {model.NO_CAUSE}",
    )
    for kernel, paper in PEAKS.items():
        least, most = claims.band(paper)
        yield claims.within(
            f"{workloads.TITLES[kernel]} reaches its highest rate",
            f"{paper} Mpps",
            peak(kernel),
            at_least=least,
            at_most=most,
            unit=" Mpps",
            note="The bounds are those of a ratio's band.",
        )
    yield claims.check(
        "Compute kernels' relative throughput at worst, against the paper's ±3%",
        worst("osmosis", workloads.COMPUTE),
        note="It is close to 1 by construction: they make no transfers.",
    )


def plot(samples: Samples) -> Figure:
    relative = _relative(samples)
    sizes = {it: f"{it // 1024}K" if it % 1024 == 0 else str(it) for it in samples.distinct("size")}

    def panel(kernel: str, title: str) -> Bars:
        ends = (
            COMPUTE_RANGE
            if kernel in workloads.COMPUTE
            else IO_RANGE
            if kernel in workloads.IO
            else ()
        )
        paper = [Published("", None, it) for it in ends]
        return Bars(title, relative.where(kernel=kernel), ("size", sizes), RELATIVE, paper=paper)

    panels = [panel(*it) for it in workloads.TITLES.items()]
    figure = plots.bar_grid([panels[:3], panels[3:]], SERIES)
    for axes in figure.axes:
        axes.set(xlabel=model.SIZE[1], ylim=(0, 1.1))
    return figure


def tabulate(samples: Samples) -> Table:
    sizes = samples.distinct("size")
    rows = [
        [title, label, *(significant(own.where(size=it).mean("mpps").value) for it in sizes)]
        for kernel, title in workloads.TITLES.items()
        for series, label in SERIES.items()
        if (own := samples.where(kernel=kernel, series=series))
    ]
    return Table("Mpps, by packet size in bytes", ["Kernel", "Set-up", *map(str, sizes)], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig11",
    title="Each workload alone, with and without management",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": [64, 512, 1024, 2048, 4096], "packets": 100, "repeats": 3},
    quick={"repeats": 2},
    revision=2,
    axes=dict([model.SIZE]),
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Throughput under OSMOSIS, relative to the unmanaged NIC's; the table has the "
    "rates. The level lines are the paper's ±3% for compute, and its overheads of 2% "
    "and 23% for IO.",
    tabulate=tabulate,
)
