"""Table 1: what a context switch costs, against the per-packet budget."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import claims, curves, estimates
from offpath.results.claims import Claim
from offpath.results.samples import Sample, Samples

from . import PAPER, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {
    "processes": "Linux processes",
    "threads": "User-level threads",
    "registers": "RISC-V register save",
}
#: The paper's, in cycles at 1 GHz, for the host or for PULP.
STATED = {"processes": "28,576 (Linux)", "threads": "211 (Caladan)", "registers": "121 (RTOS)"}
#: Where the paper's Figure 3 has IO kernels begin to fit.
BUDGET_SIZE = 256

METHOD = """\
The first two are measured on this machine. Two processes on one core pass a byte to and fro \
through pipes; two user-level threads swap stacks with _setjmp and _longjmp, with no scheduler. \
The third is simulated: a PU saves its 31 registers to L1 and restores them, which is only a part \
of what the paper's RTOS does. A nanosecond is a cycle at 1 GHz."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator, program = nic.Simulator(lab), lab.target.write("switches", "")
    source = lab.target.write("switches.c", Path(__file__).with_name("switches.c").read_text())
    lab.target.run(["cc", "-O2", "-U_FORTIFY_SOURCE", "-o", program, source])
    for point in lab.sweep(series=SERIES):
        if point["series"] == "registers":
            few, many = (
                simulator.alone(point["repeat"], "switch", 64, argument=it) for it in (1, 101)
            )
            yield point | {"ns": (many - few) / 100}
        else:
            command = [program, point["series"], str(lab.parameters["switches"])]
            yield point | {"ns": float(lab.target.run(command))}


def judge(samples: Samples) -> Iterator[Claim]:
    budget = model.budget(BUDGET_SIZE)
    shares = Samples({**row, "share": row["ns"] / budget} for row in samples)
    for name, label in SERIES.items():
        yield claims.within(
            f"{label}: a switch takes the per-packet budget, or is of its order",
            "higher or of the same order",
            estimates.geometric_mean([row["share"] for row in shares.where(series=name)]),
            at_least=0.1,
            unit="×",
            note=f"Of the {budget:.0f} cycles for {BUDGET_SIZE} bytes."
            + (" Caladan's switch includes its scheduler; this has none." * (name == "threads")),
        )


def plot(samples: Samples) -> "Figure":
    times = {label: samples.where(series=name).mean("ns") for name, label in SERIES.items()}
    marks = {f"Budget at {size} B": model.budget(size) for size in (64, BUDGET_SIZE, 4096)}
    return curves.bars(times, "Context switch (ns)", marks)


def tabulate(samples: Samples) -> Table:
    rows = [
        [label, samples.where(series=name).mean("ns").describe(), STATED[name]]
        for name, label in SERIES.items()
    ]
    return Table("A context switch (ns)", ["", "Here", "In the paper"], rows)


EXPERIMENT = Experiment(
    id="osmosis/table1",
    title="The cost of a context switch",
    source=f"{PAPER}, §3.",
    method=METHOD,
    needs=[*nic.NEEDS, "cc"],
    stays_here=True,
    parameters={"switches": 100_000, "repeats": 9},
    quick={"switches": 20_000, "repeats": 5},
    missing={"BlueField-2": "It needs that device's Arm cores."},
    measures={"ns": "Context switch (ns)"},
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
