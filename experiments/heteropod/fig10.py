"""Figure 10: the end-to-end latency of two chained applications."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, chains, split
from .chains import LATENCY, SERIES, Chain, gain

TEXT = "The host runs the app. The DPU runs the proxy. One pod spans the two. Nothing is rebuilt."
APPS = {"assistant": "Assistant (Node.js)", "mapreduce": "MapReduce (Python)"}
CHAINS = {
    "assistant": Chain(
        "assistant.js",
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
REMARKS = {
    "socket": "They still build and parse HTTP, and if they outnumber the cores not all can poll.",
    "molecule": "They compute little, so this is mostly the cost of the language's HTTP.",
}

METHOD = f"""\
Five Node.js functions turn a sentence into a command for a device, in the manner of \
ServerlessBench's Alexa. Three Python functions split a short text, count its words and merge the \
counts. Each calls the next and waits, and the first times the whole. Across, they alternate \
between the host and the DPU. They are our own, and do little but communicate: the more a function \
computes, the nearer every ratio is to 1.

{chains.METHOD}"""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    rig = chains.Rig(lab, CHAINS)
    placements = rig.warm_up(SIDES, lab.parameters["warm_up"])
    for point in lab.sweep(app=APPS, placement=placements, series=SERIES):
        sides, seconds = SIDES[point["placement"]], lab.parameters["seconds"]
        latency = rig.time(point["app"], sides, point["series"], seconds)
        yield point | {"latency_us": latency, "fidelity": rig.worker.fidelity}


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    host = samples.where(placement="host")
    for (app, series), paper in STATED.items():
        text = f"{APPS[app]}: {SERIES[series]} is faster than HTTP"
        note = f"{chains.ON_THE_HOST} {REMARKS[series]}"
        yield claims.ratio(text, paper, gain(host.where(app=app), "http", series), note)

    for app, title in APPS.items():
        text = f"{title}: JSON lines on hetero-socket are faster than HTTP"
        note = "On the host. The functions are changed for it, unlike the paper's."
        yield claims.check(text, gain(host.where(app=app), "http", "lines-socket"), note=note)
        if across := samples.where(app=app, placement="across"):
            text = f"{title}: across host and DPU, hetero-socket is faster than HTTP"
            yield claims.check(text, gain(across, "http", "socket"), note=split.WHERE)


def plot(samples: Samples) -> Figure:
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
    link=LINK,
    method=METHOD,
    needs=[*chains.NEEDS, "python3"],
    needs_here=["cc"],
    targets=split.TARGETS,
    vm_parts=split.VM_PARTS,
    parameters={
        "seconds": 0.4,
        "warm_up": 6.0,
        "repeats": 7,
        "emulated": {"seconds": 1.0, "repeats": 2},
    },
    quick={"seconds": 0.1, "warm_up": 1.0},
    missing={"On a DPU behind CXL": "it needs a CXL memory device."},
    axes={"placement": "Placement", "app": "Application"},
    measures=dict([LATENCY]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption=f"The mean latency of each whole chain, by where its functions run. {split.WHERE}",
    tabulate=tabulate,
    revision=2,
)
