"""Figure 11: a pod's start with its image cached or not, and scheduling that knows which."""

import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.kubernetes.cluster import EXTENDED
from offpath.lab import Experiment, Lab, Table, pod_start
from offpath.results import claims, curves
from offpath.results.claims import Claim
from offpath.results.samples import Sample, Samples

from . import PAPER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
one at a time. An image that had to be pulled is removed again. The first two series name their \
node; the last two leave it to a stock kube-scheduler, without and with the extender. The \
registry is one virtual link away and nodes keep images in memory, so a pull costs only CPU time. \
The paper measures Knative's responses on four machines, and its policy also finds templates to \
fork, where every start here is a whole new pod."""


def measure(lab: Lab) -> Iterator[Sample]:
    workers, numbers = lab.parameters["workers"], range(lab.parameters["functions"])
    # The extender would remember where the other series have pulled an image, so it has its own.
    homes = {
        f"{kind}{it}": pod_start.worker(it % workers)
        for kind in ("stock", "aware")
        for it in numbers
    }
    with pod_start.deploy(lab.target, workers, homes) as functions:
        for point in lab.sweep(function=numbers, series=SERIES):
            number, series = point["function"], point["series"]
            spec = {
                "cached": {"nodeName": pod_start.worker(number % workers)},
                "uncached": {"nodeName": pod_start.worker((number + 1) % workers)},
                "default": {},
                "aware": {"schedulerName": EXTENDED},
            }[series]
            kind = "aware" if series == "aware" else "stock"
            yield point | functions.start(f"{kind}{number}", **spec)


def _means(samples: Samples, column: str) -> Samples:
    return samples.combined(column, statistics.fmean, keeping=["series"])


def _pulled(samples: Samples, series: str) -> str:
    own = samples.where(series=series)
    return f"{len(own.where(pulled=1))} of {len(own)}"


def judge(samples: Samples) -> Iterator[Claim]:
    means, size = _means(samples, "start_ms"), max(samples.distinct("image_mb"))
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


def plot(samples: Samples) -> "Figure":
    means = _means(samples, "start_ms")
    values = {label: means.where(series=it).mean("start_ms") for it, label in SERIES.items()}
    return curves.bars(values, START[1], {"Paper: Knative": 481, "Paper: HeteroK8s-Kn": 33})


def tabulate(samples: Samples) -> Table:
    means = _means(samples, "start_ms")
    rows = [
        [label, means.where(series=it).mean("start_ms").describe(), _pulled(samples, it)]
        for it, label in SERIES.items()
    ]
    return Table("Mean start", ["Series", START[1], "Starts with a pull"], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig11",
    title="Pod start by image cache and scheduler",
    source=f"{PAPER}, §5.3.",
    method=METHOD,
    stays_here=True,
    parameters={"workers": 4, "functions": 4, "repeats": 6},
    quick={"functions": 2, "repeats": 5},
    axes={"function": "Function"},
    measures=dict([START, ("pulled", "Share of starts with a pull")]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
