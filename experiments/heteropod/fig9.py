"""Figure 9: the latency of one edge of a DAG of functions, by placement."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import PAPER, chains
from .chains import LATENCY, SERIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLACEMENTS = {
    "host-host": "CPU to CPU",
    "dpu-dpu": "DPU to DPU",
    "host-dpu": "CPU to DPU",
    "dpu-host": "DPU to CPU",
}
SIDES = {name: name.split("-") for name in PLACEMENTS}
REQUEST = {"utterance": "Turn on the light in the kitchen"}
EDGE = chains.Chain("function.js", ["echo", "echo"], REQUEST, REQUEST)

METHOD = f"""\
One Node.js function calls another, which returns the message. The latency is the mean round trip.

{chains.METHOD}"""


def measure(lab: Lab) -> Iterator[Sample]:
    rig = chains.Rig(lab, {"edge": EDGE})
    placements = rig.warm_up(SIDES, lab.parameters["warm_up"])
    for point in lab.sweep(placement=placements, series=SERIES):
        sides, seconds = SIDES[point["placement"]], lab.parameters["seconds"]
        yield point | {"latency_us": rig.time("edge", sides, point["series"], seconds)}


def judge(samples: Samples) -> Iterator[Claim]:
    def gain(slower: str, faster: str) -> str:
        return samples.ratio("latency_us", slower, faster).describe("×")

    note = f"The geometric mean over the placements. {chains.STAND_IN}"
    relayed = samples.ratio("latency_us", "http", "molecule")
    yield claims.ratio("Relayed IPC is faster than HTTP", 10, relayed, note)
    yield claims.ratio(
        "hetero-socket is faster than relayed IPC",
        2,
        samples.ratio("latency_us", "molecule", "socket"),
        f"{note} The library by itself makes these messages {gain('tcp', 'socket')} as fast, and "
        f"HTTP {gain('http', 'http-socket')}.",
    )
    text = "Both hold on a DPU's own cores, and across PCIe"
    yield claims.needs_hardware(text, "about 10× and 2×", "a BlueField")


def plot(samples: Samples) -> "Figure":
    bars = plots.Bars("One call and its answer", samples, ("placement", PLACEMENTS), LATENCY)
    return plots.bar_grid([[bars]], SERIES)


def tabulate(samples: Samples) -> Table:
    placements = {it: label for it, label in PLACEMENTS.items() if samples.where(placement=it)}
    rows = [
        [label]
        + [
            significant(samples.where(series=series, placement=it).mean("latency_us").value)
            for it in placements
        ]
        for series, label in SERIES.items()
    ]
    return Table("Mean round trip in microseconds", ["", *placements.values()], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig9",
    title="One edge of a DAG of functions",
    source=f"{PAPER}, §5.2.",
    method=METHOD,
    needs=chains.NEEDS,
    stays_here=True,
    parameters={"seconds": 0.4, "warm_up": 1.0, "repeats": 5},
    quick={"seconds": 0.06, "warm_up": 0.25, "repeats": 7},
    axes={"placement": "Placement"},
    measures=dict([LATENCY]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
