"""Table 1: what a context switch costs, against the per-packet budget."""

from collections.abc import Iterator
from pathlib import Path

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model

SERIES = {
    "processes": "Linux processes",
    "threads": "User-level threads",
    "registers": "RISC-V register save",
}
#: The paper's, in cycles at 1 GHz, for the host or for PULP.
STATED = {"processes": ("Linux", 28_576), "threads": ("Caladan", 211), "registers": ("RTOS", 121)}
#: Two values are of the same order if the ratio of them is nearer to 1 than to a tenth.
SAME_ORDER = 10**-0.5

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


def _times(samples: Samples, series: str, ns: float) -> Estimate:
    own = Samples({**row, "times": row["ns"] / ns} for row in samples.where(series=series))
    return own.geometric_mean("times")


def judge(samples: Samples) -> Iterator[Finding]:
    size = max(model.SIZES)
    yield claims.within(
        "A switch between Linux processes is above the per-packet budget, or of its order",
        "higher or of the same order",
        _times(samples, "processes", model.budget(size)),
        at_least=SAME_ORDER,
        unit="×",
        note=f"Of the largest budget in Figure 3, {model.budget(size):,.0f} ns for {size:,} bytes.",
    )
    for name, note in {
        "processes": "The paper's is from another CPU and kernel, and it does not give its method.",
        "threads": "This is no measurement of Caladan, whose switch includes its scheduler.",
        "registers": "It follows from 31 stores and 31 loads. An RTOS also traps and schedules.",
    }.items():
        system, ns = STATED[name]
        text = f"{SERIES[name]}, against the paper's {ns:,} ns for {system}"
        yield claims.check(text, _times(samples, name, ns), note=note)


def plot(samples: Samples) -> Figure:
    times = {label: samples.where(series=name).mean("ns") for name, label in SERIES.items()}
    marks = {f"Budget at {size:,} B": model.budget(size) for size in (64, 256, 4096)}
    paper = {SERIES[name]: ns for name, (_, ns) in STATED.items()}
    return curves.bars(times, "Context switch (ns)", marks, paper)


def tabulate(samples: Samples) -> Table:
    rows = [
        [SERIES[name], samples.where(series=name).mean("ns").describe(), f"{ns:,} ({system})"]
        for name, (system, ns) in STATED.items()
    ]
    return Table("A context switch (ns)", ["", "Here", "In the paper"], rows)


EXPERIMENT = Experiment(
    id="osmosis/table1",
    title="The cost of a context switch",
    source=f"{PAPER}, §3.",
    link=LINK,
    method=METHOD,
    needs=[*nic.NEEDS, "cc"],
    stays_here=True,
    parameters={"switches": 100_000, "repeats": 9},
    quick={"switches": 20_000, "repeats": 5},
    missing={
        "BlueField-2": "It needs that device's Arm cores.",
        "Caladan": "It is not rebuilt. Threads with no scheduler are shown, and not judged.",
        "RTOS": "It is not rebuilt. Saving the registers is shown, and not judged.",
    },
    measures={"ns": "Context switch (ns)"},
    measure=measure,
    judge=judge,
    plot=plot,
    caption="What one switch costs, against the per-packet budget at three packet sizes. The "
    "paper's values are for Linux and Caladan on a Ryzen 7 5700, and for an RTOS on "
    "PULP.",
    tabulate=tabulate,
)
