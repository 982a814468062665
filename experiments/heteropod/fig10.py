"""Figure 10: the end-to-end latency of two chained applications."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import PAPER, chains
from .chains import LATENCY, SERIES, Chain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TEXT = "The host runs the app. The DPU runs the proxy. One pod spans the two. Nothing is rebuilt."
APPS = {"assistant": "Assistant (Node.js)", "mapreduce": "MapReduce (Python)"}
CHAINS = {
    "assistant": Chain(
        "function.js",
        ["hear", "understand", "plan", "authorise", "actuate"],
        {"utterance": "Turn on the light in the kitchen"},
        {"speech": "The light will start."},
    ),
    "mapreduce": Chain("function.py", ["split", "map", "reduce"], TEXT, [["the", 5]]),
}
PLACEMENTS = {"host": "CPU", "dpu": "DPU", "across": "Across"}
SIDES = {"host": ["host"], "dpu": ["dpu"], "across": ["host", "dpu"]}
#: How many times lower than over HTTP the paper's latencies are.
STATED = {
    ("assistant", "socket"): (1.96, 2.34),
    ("assistant", "molecule"): (1.94, 2.32),
    ("mapreduce", "socket"): (4.19, 4.45),
    ("mapreduce", "molecule"): (4.20, 4.21),
}

METHOD = f"""\
Five Node.js functions turn a sentence into a command for a device, in the manner of \
ServerlessBench's Alexa. Three Python functions split a short text, count its words and merge the \
counts. Each calls the next and waits, and the first times the whole. Across, they alternate \
between the host and the DPU. They are our own, and do little but communicate: the more a function \
computes, the nearer every ratio is to 1.

{chains.METHOD}"""


def measure(lab: Lab) -> Iterator[Sample]:
    rig = chains.Rig(lab, CHAINS)
    placements = rig.warm_up(SIDES, lab.parameters["warm_up"])
    for point in lab.sweep(app=APPS, placement=placements, series=SERIES):
        sides, seconds = SIDES[point["placement"]], lab.parameters["seconds"]
        yield point | {"latency_us": rig.time(point["app"], sides, point["series"], seconds)}


def judge(samples: Samples) -> Iterator[Claim]:
    for (app, series), paper in STATED.items():
        own = samples.where(app=app)
        note = f"The geometric mean over the placements. {chains.STAND_IN}"
        if series == "socket":
            alone = own.ratio("latency_us", "tcp", "socket").describe("×")
            note += f" Against the same messages on kernel TCP it is {alone}."
        text = f"{APPS[app]}: {SERIES[series]} is faster than HTTP"
        yield claims.ratio(text, paper, own.ratio("latency_us", "http", series), note)
    text = "The same holds on the paper's two DPUs"
    yield claims.needs_hardware(text, "1.96–4.45×", "a BlueField, and a DPU behind CXL")


def plot(samples: Samples) -> "Figure":
    panels = [
        plots.Bars(title, samples.where(app=app), ("placement", PLACEMENTS), LATENCY)
        for app, title in APPS.items()
    ]
    return plots.bar_grid([panels], SERIES)


def tabulate(samples: Samples) -> Table:
    cells = [{"app": app, "placement": it} for app in APPS for it in PLACEMENTS]
    cells = [it for it in cells if samples.where(**it)]
    rows = [
        [label]
        + [significant(samples.where(series=series, **it).mean("latency_us").value) for it in cells]
        for series, label in SERIES.items()
    ]
    header = [f"{APPS[it['app']].split()[0]}, {PLACEMENTS[it['placement']]}" for it in cells]
    return Table("Mean latency in microseconds", ["", *header], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig10",
    title="Chained applications",
    source=f"{PAPER}, §5.2.",
    method=METHOD,
    needs=[*chains.NEEDS, "python3"],
    stays_here=True,
    parameters={"seconds": 0.4, "warm_up": 1.5, "repeats": 5},
    quick={"seconds": 0.05, "warm_up": 0.2, "repeats": 8},
    axes={"placement": "Placement", "app": "Application"},
    measures=dict([LATENCY]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
