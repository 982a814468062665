"""Figure 3: what each kernel takes for one packet, against the per-packet budget."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model, workloads

SERIES = {**workloads.TITLES, "budget": "Per-packet budget"}
CYCLES = ("cycles", "Service time (cycles)")

METHOD = f"""\
{model.METHOD}

Each packet has the NIC to itself. Its service time is for how long it holds its PU: the launch, \
the kernel and its IO. The budget is 32 PUs times its time on the link. The kernels do what the \
authors' do, so IO read repeats its two transfers for each KiB of a packet."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        cycles = budget = model.budget(point["size"])
        if point["series"] != "budget":
            kernel = workloads.KERNELS[point["series"]]
            cycles = simulator.alone(point["repeat"], kernel, point["size"])
        yield point | {"cycles": cycles, "of_budget": cycles / budget}


def judge(samples: Samples) -> Iterator[Finding]:
    compute = [row for row in samples if row["series"] in workloads.COMPUTE]
    large_io = [row for row in samples if row["series"] in workloads.IO and row["size"] > 256]
    smallest = [row for row in samples.where(size=64) if row["series"] != "budget"]
    yield claims.within(
        "Compute kernels exceed the budget at every size",
        "above the budget",
        model.extreme(min, compute, "of_budget", "series", "size"),
        at_least=1,
        unit="×",
        note="The least of all sizes and kernels.",
    )
    yield claims.within(
        "IO kernels fit the budget above 256 bytes",
        "within the budget",
        model.extreme(max, large_io, "of_budget", "series", "size"),
        at_most=1,
        unit="×",
        note="The most of IO read and IO write.",
    )
    yield claims.within(
        "No kernel fits the budget at 64 bytes",
        "above the budget",
        model.extreme(min, smallest, "of_budget", "series"),
        at_least=1,
        unit="×",
        note="The least of all kernels.",
    )
    large = [row for row in samples.where(series="filter") if row["size"] > 256]
    most = model.extreme(max, large, "of_budget", "size")
    note = "The paper's sentence on IO kernels names only reads, writes and sends."
    text = "Filtering fits the budget above 256 bytes"
    yield claims.check(text, most, note=note, holds=most.value <= 1)


def plot(samples: Samples) -> Figure:
    return plots.panel_grid([[Panel("", samples, model.SIZE, CYCLES, log_y=True)]], SERIES)


def tabulate(samples: Samples) -> Table:
    sizes = samples.distinct("size")
    rows = [
        [
            label,
            *(f"{samples.where(series=name, size=it).mean('cycles').value:,.0f}" for it in sizes),
        ]
        for name, label in SERIES.items()
    ]
    return Table("Cycles, by packet size in bytes", ["", *map(str, sizes)], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig3",
    title="Service time against the per-packet budget",
    source=f"{PAPER}, §3.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "repeats": 3},
    quick={"repeats": 2},
    axes=dict([model.SIZE]),
    measures=dict([CYCLES]),
    revision=2,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The time for which one packet holds a PU. A kernel above the budget, which is the "
    "paper's formula, cannot keep up with a 400 Gbit/s link.",
    tabulate=tabulate,
)
