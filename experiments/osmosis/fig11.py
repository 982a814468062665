"""Figure 11: what management costs a workload that has the NIC to itself."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Bars, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model

SETUPS = {"reference": model.REFERENCE, "osmosis": model.osmosis(), "fine": model.osmosis(64)}
SERIES = {
    "reference": "No management",
    "osmosis": "OSMOSIS, 512 B fragments",
    "fine": "OSMOSIS, 64 B fragments",
}
RATE = ("mpps", "Mpps")
RELATIVE = ("relative", "Relative throughput")
#: The ends of the paper's ranges of relative throughput.
COMPUTE_RANGE, IO_RANGE = (0.97, 1.03), (0.77, 0.98)

METHOD = f"""\
{model.METHOD}

One tenant fills the ingress link. The paper does not give this figure's fragment size, so two are \
run, and the model's default of 512 bytes is judged."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(kernel=model.KERNELS, size=lab.parameters["sizes"], series=SERIES):
        traffic = {"size": point["size"], "packets": lab.parameters["bytes"] // point["size"]}
        tenant = {"kernel": point["kernel"], "traffic": traffic}
        [report] = simulator.run(point["repeat"], [tenant], nic=SETUPS[point["series"]]).values()
        yield point | {"mpps": report["mpps"]}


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
        worst("osmosis", model.IO),
        "The paper's overheads are 2–23%. Here the assumed handshake and fragment decide it: 512 "
        "bytes take 10 cycles on AXI and 10.24 on the link, which hides the cost. With fragments "
        f"of 64 bytes it is {worst('fine', model.IO).describe('×')}.",
    )
    least, most = claims.band(310)
    yield claims.within(
        "Aggregate reaches its highest rate",
        "310 Mpps",
        peak("aggregate"),
        at_least=least,
        at_most=most,
        unit=" Mpps",
        note="Set by the kernel's instructions. The bounds are those of a ratio's band.",
    )
    yield claims.check(
        "Compute kernels' relative throughput at worst, against the paper's ±3%",
        worst("osmosis", model.COMPUTE),
        note="It is 1 by construction: they make no transfers, and the model hides a decision "
        "behind the packet's fetch, as the paper describes.",
    )
    yield claims.check(
        "IO write's highest rate, against the paper's 332 Mpps",
        peak("io-write"),
        " Mpps",
        "It follows from an assumption: a write takes one beat and a handshake of 2 cycles.",
    )


def plot(samples: Samples) -> Figure:
    relative = _relative(samples)
    sizes = {it: f"{it // 1024}K" if it % 1024 == 0 else str(it) for it in samples.distinct("size")}

    def panel(kernel: str, title: str) -> Bars:
        ends = COMPUTE_RANGE if kernel in model.COMPUTE else IO_RANGE if kernel in model.IO else ()
        paper = [Published("", None, it) for it in ends]
        return Bars(title, relative.where(kernel=kernel), ("size", sizes), RELATIVE, paper=paper)

    panels = [panel(*it) for it in model.KERNELS.items()]
    figure = plots.bar_grid([panels[:3], panels[3:]], SERIES)
    for axes in figure.axes:
        axes.set(xlabel=model.SIZE[1], ylim=(0, 1.1))
    return figure


def tabulate(samples: Samples) -> Table:
    sizes = samples.distinct("size")
    rows = [
        [title, label, *(significant(own.where(size=it).mean("mpps").value) for it in sizes)]
        for kernel, title in model.KERNELS.items()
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
    parameters={"sizes": model.SIZES, "bytes": 4 << 20, "repeats": 3},
    quick={"sizes": [64, 512, 4096], "bytes": 1 << 20, "repeats": 2},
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
