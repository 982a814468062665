"""Figure 9: the latency of one edge of a DAG of functions, by placement."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, chains, split
from .chains import LATENCY, SERIES, gain

PLACEMENTS = {
    "host-host": "CPU to CPU",
    "dpu-dpu": "DPU to DPU",
    "host-dpu": "CPU to DPU",
    "dpu-host": "DPU to CPU",
}
SIDES = {name: name.split("-") for name in PLACEMENTS}
REQUEST = {"utterance": "Turn on the light in the kitchen"}
EDGE = chains.Chain("assistant.js", ["echo", "echo"], REQUEST, REQUEST)

METHOD = f"""\
One Node.js function calls another, which returns the message. The latency is the mean round trip.

{chains.METHOD}"""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    rig = chains.Rig(lab, {"edge": EDGE})
    placements = rig.warm_up(SIDES, lab.parameters["warm_up"])
    for point in lab.sweep(placement=placements, series=SERIES):
        sides, seconds = SIDES[point["placement"]], lab.parameters["seconds"]
        latency = rig.time("edge", sides, point["series"], seconds)
        yield point | {"latency_us": latency, "fidelity": rig.worker.fidelity}


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    host = samples.where(placement="host-host")
    yield claims.ratio(
        "A Molecule-style call is faster than one by HTTP",
        10,
        gain(host, "http", "molecule"),
        f"{chains.ON_THE_HOST} The paper's HTTP goes through Express, and ours is bare.",
    )
    yield claims.ratio(
        "An unchanged HTTP call on hetero-socket is faster than a Molecule-style one",
        2,
        gain(host, "molecule", "socket"),
        f"{chains.ON_THE_HOST} The library shortens a message's passage, but the function still "
        "builds and parses HTTP, which a Molecule-style one does not.",
    )

    for text, slower, faster in [
        ("HTTP is faster with hetero-socket than without", "http", "socket"),
        ("JSON lines are faster with hetero-socket than without", "lines", "lines-socket"),
        ("JSON lines on hetero-socket are faster than Molecule-style", "molecule", "lines-socket"),
    ]:
        yield claims.check(text, gain(host, slower, faster), note="On the host.")
    others = Samples(it for it in samples if it["placement"] != "host-host")
    for text, slower, faster in [
        ("On or to the DPU, Molecule-style is faster than HTTP", "http", "molecule"),
        ("On or to the DPU, hetero-socket is faster than Molecule-style", "molecule", "socket"),
    ]:
        note = f"The geometric mean over those placements. {split.WHERE}"
        yield claims.check(text, gain(others, slower, faster), note=note)


def plot(samples: Samples) -> Figure:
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
    link=LINK,
    method=METHOD,
    needs=chains.NEEDS,
    needs_here=["cc"],
    targets=split.TARGETS,
    vm_parts=split.VM_PARTS,
    parameters={
        "seconds": 0.4,
        "warm_up": 3.0,
        "repeats": 5,
        "emulated": {"seconds": 1.0, "repeats": 2},
    },
    quick={"seconds": 0.08, "warm_up": 0.6},
    axes={"placement": "Placement"},
    measures=dict([LATENCY]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The mean round trip of a call between two Node.js functions, by where each runs. "
    f"{split.WHERE}",
    tabulate=tabulate,
    revision=2,
)
