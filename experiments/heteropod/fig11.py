"""Figure 11: a pod's start with its image cached or not, and scheduling that knows which."""

import os
import statistics
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER
from .pod_sites import open_site
from .pod_start import Functions

SERIES = {
    "cached": "Image cached",
    "uncached": "Image not cached",
    "default": "Stock scheduler",
    "aware": "Image-aware extender",
}
START = ("start_ms", "Start (ms)")

METHOD = """\
A throwaway cluster on this machine has a real API server, registry and kubelets, and a DPU's node \
that runs the extender. Each function is a Python program whose image is cached on one worker. A \
start lasts from the request that creates its pod until the function's first act, and pods start \
one at a time. An image that had to be pulled is removed again, and each repeat has a new cluster.

The first two series name their node, and start each function once. The last two leave the node to \
a stock kube-scheduler, without and with the extender. Its choice is partly random, so they start \
the functions in turn several times. The \
registry is one virtual link away and nodes keep images in memory, so a pull costs only CPU time. \
The paper measures Knative's responses on four machines, and its policy also finds templates to \
fork, where every start here is a whole new pod.

On an inventory the cluster is its own, and each repeat has new images. They are pulled from the \
control node, which also keeps the time. Its one scheduler always asks the extender, which for the \
stock series gives every node the same score."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    numbers, turns = range(lab.parameters["functions"]), range(lab.parameters["turns"])
    with open_site(lab.target, lab.parameters["workers"]) as site:

        def worker(number: int) -> str:
            return site.workers[number % len(site.workers)]

        # The extender would remember the other series' pulls, so it has images of its own.
        homes = {f"{kind}{it}": worker(it) for kind in ("stock", "aware") for it in numbers}
        functions = Functions(site, homes)
        with functions.provided():
            for point in lab.sweep(turn=turns, function=numbers, series=SERIES):
                number, is_aware = point["function"], point["series"] == "aware"
                node = {"cached": worker(number), "uncached": worker(number + 1)}.get(
                    point["series"]
                )
                if point["turn"] == 0 or not node:
                    name = f"{'aware' if is_aware else 'stock'}{number}"
                    yield point | functions.start(name, node, is_aware)


def _means(samples: Samples) -> Samples:
    """The paper compares arithmetic means."""
    return samples.combined("start_ms", statistics.fmean, keeping=["series"])


def _pulled(samples: Samples, series: str) -> str:
    own = samples.where(series=series)
    return f"{len(own.where(pulled=1))} of {len(own)}"


def judge(samples: Samples) -> Iterator[Finding]:
    means, size = _means(samples), max(samples.distinct("image_mb"))
    yield claims.ratio(
        "A pod starts later if its image is not cached",
        10,
        means.ratio("start_ms", "uncached", "cached"),
        f"An image is {size:.0f} MB, compressed. The ratio grows with it; the paper gives none.",
    )
    yield claims.ratio(
        "Image-aware scheduling shortens the mean start",
        14.4,
        means.ratio("start_ms", "default", "aware"),
        f"The stock scheduler's pods pulled in {_pulled(samples, 'default')} starts, and the "
        f"extender's in {_pulled(samples, 'aware')}. Its own ImageLocality plugin is on, but gives "
        "nothing for images this small. Nothing is forked, so a pull is all that it can save.",
    )


def plot(samples: Samples) -> Figure:
    values = {label: samples.where(series=it).mean("start_ms") for it, label in SERIES.items()}
    return curves.bars(values, START[1], {}, paper={SERIES["default"]: 481, SERIES["aware"]: 33})


def tabulate(samples: Samples) -> Table:
    rows = [
        [label, samples.where(series=it).mean("start_ms").describe(), _pulled(samples, it)]
        for it, label in SERIES.items()
    ]
    return Table("Mean start", ["Series", START[1], "Starts with a pull"], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig11",
    title="Pod start by image cache and scheduler",
    source=f"{PAPER}, §5.3.",
    link=LINK,
    method=METHOD,
    # Without root it makes no cluster, and needs nothing here.
    needs=["kubectl"] if os.geteuid() == 0 else [],
    parameters={"workers": 4, "functions": 4, "turns": 2, "repeats": 5},
    quick={"functions": 1, "turns": 6, "repeats": 3},
    axes={"function": "Function", "turn": "Turn"},
    measures=dict([START, ("pulled", "Share of starts with a pull")]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The mean time from creating a pod to its function's first act. The paper's values are "
    "Knative's mean response times, and its policy also forks.",
    tabulate=tabulate,
    revision=2,
)
