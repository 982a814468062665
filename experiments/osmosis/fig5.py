"""Figure 5: large transfers hold small ones up, on a NIC with no management."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, measures, model, workloads
from .workloads import CONGESTOR, VICTIM

SERIES = workloads.TRANSFERS
SIZE = ("size", "Congestor's transfers (bytes)")
SLOWDOWN = ("slowdown", "Victim's slowdown (×)")
LEAST, MOST = 4, 15

METHOD = f"""\
{model.METHOD}

{workloads.CONTENTION_METHOD} The slowdown is the victim's mean kernel time over what it is when \
its packets come first."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)

    def victim(point: Sample, first: int) -> float:
        workload = workloads.contention(point["series"], point["size"], first)
        journeys = simulator.journeys(point["repeat"], workload, model.REFERENCE)
        return measures.completion(measures.of(VICTIM, journeys))

    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        beside = victim(point, first=CONGESTOR)
        yield point | {"slowdown": beside / victim(point, first=VICTIM), "cycles": beside}


def judge(samples: Samples) -> Iterator[Finding]:
    largest = samples.where(size=max(samples.distinct("size")))
    least, most = (model.extreme(pick, largest, "slowdown", "series") for pick in (min, max))
    # A mean over the kinds could lie in the range though none of them does.
    furthest = least if LEAST / least.value > most.value / MOST else most
    yield claims.ratio(
        "A congestor slows every kind of a victim's IO down",
        (LEAST, MOST),
        furthest,
        f"The kind that fits the range worst, beside the largest transfers. {model.NO_CAUSE} The "
        "RTL agrees with the model on these kernels, and the authors' own were not run.",
    )
    for name, label in SERIES.items():
        here = largest.where(series=name).geometric_mean("slowdown")
        text = f"{label}: the slowdown is in the paper's range"
        yield claims.check(text, here, holds=LEAST <= here.value <= MOST)


def plot(samples: Samples) -> Figure:
    paper = [Published("", None, it) for it in (LEAST, MOST)]
    return plots.panel_grid([[Panel("", samples, SIZE, SLOWDOWN, paper=paper)]], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig5",
    title="Head-of-line blocking in the IO engines",
    source=f"{PAPER}, §3.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "repeats": 2},
    revision=2,
    axes=dict([SIZE]),
    measures=dict([SLOWDOWN]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="How much longer a victim's 64-byte transfer takes beside a congestor. The level "
    "lines are the ends of the paper's range.",
)
