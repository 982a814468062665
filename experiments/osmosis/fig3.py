"""Figure 3: what each kernel takes for one packet, against the per-packet budget."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {**model.KERNELS, "budget": "Budget"}
CYCLES = ("cycles", "Service time (cycles)")

METHOD = f"""\
{model.METHOD}

Each packet has the NIC to itself. Its service time is for how long it holds its PU: the fetch \
into L1, the launch, the kernel and its IO. The budget is 32 PUs times its time on the link."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        cycles = budget = model.budget(point["size"])
        if point["series"] != "budget":
            cycles = simulator.alone(point["repeat"], point["series"], point["size"])
        yield point | {"cycles": cycles, "of_budget": cycles / budget}


def judge(samples: Samples) -> Iterator[Claim]:
    compute = [row for row in samples if row["series"] in model.COMPUTE]
    large_io = [row for row in samples if row["series"] in model.IO and row["size"] > 256]
    smallest = [row for row in samples.where(size=64) if row["series"] != "budget"]
    yield claims.within(
        "Compute kernels exceed the budget at every size",
        "above the budget",
        model.extreme(compute, "of_budget", min),
        at_least=1,
        unit="×",
        note="The least of all sizes and kernels.",
    )
    yield claims.within(
        "IO kernels fit the budget above 256 bytes",
        "within the budget",
        model.extreme(large_io, "of_budget", max),
        at_most=1,
        unit="×",
        note="The most of IO read and IO write. The paper does not class Filtering here.",
    )
    yield claims.within(
        "No kernel fits the budget at 64 bytes",
        "above the budget",
        model.extreme(smallest, "of_budget", min),
        at_least=1,
        unit="×",
    )


def plot(samples: Samples) -> "Figure":
    share = ("of_budget", "Service time / budget")
    panels = [Panel("", samples, model.SIZE, measure, log_y=True) for measure in (CYCLES, share)]
    return plots.panel_grid([panels], SERIES)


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
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "repeats": 3},
    quick={"repeats": 2},
    axes=dict([model.SIZE]),
    measures=dict([CYCLES]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
