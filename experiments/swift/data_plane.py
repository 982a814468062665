"""Direct queue pairs against KRCore-style shared ones: Figures 8 to 10, but for the operation."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial

from offpath.lab import Experiment, Lab, Table, verbs
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER

SERIES = {"direct": "Swift (direct)", "shared": "KRCore-style"}
MODES = ["sync", "async"]
THREADS = ("threads", "Threads")
MEASURES = {"rps": "Requests a second", "latency_us": "Mean latency (µs)"}
DEVICE = "two RNICs"

#: For each mode, the percentages by which Swift's throughput is higher and its latency lower.
Gains = Mapping[str, tuple[float, float]]

METHOD = """\
Threads on one worker drive a peer on another. In sync mode each posts one request and waits for \
it. In async mode it posts a batch and waits for all of it, and the latency is the batch's. After \
each sample, every thread checks the data that it has moved. The paper gives neither its payload \
nor its batch size. Each repeat starts the peer, the broker and the client anew.

A direct thread has a queue pair of its own, as a Swift handler does where the driver lets it \
post. KRCore is a module for Linux 4.15.0-46, so a broker process stands in for it. As in KRCore, \
threads share its queue pairs, payloads are not copied, and each post and poll is a system call. \
Unlike there, a request also passes to the broker's thread, and the pairs are RC, not DCT. Both \
series yield the core for a while as they wait, and then sleep.

On Soft-RoCE a direct post is a system call too, and the guest's one emulated core also does the \
NIC's work. So on vm the ratios are not judged."""


def measure(lab: Lab, operation: verbs.Operation) -> Iterator[Sample]:
    lab = lab.adapted()
    size, seconds = lab.parameters["size"], lab.parameters["seconds"]
    room = min(max(lab.parameters["threads"]), verbs.MOST_CLIENTS)
    batches = {"sync": 1, "async": lab.parameters["batch"]}
    sweep = lab.sweep(threads=lab.parameters["threads"], mode=MODES, series=SERIES)
    # Each repeat has its own peer, broker and client. Booting its own guests would take too long.
    for _, repeat in itertools.groupby(sweep, lambda point: point["repeat"]):
        points = list(repeat)
        warm_up = [(series, 1, 1) for series in SERIES]
        loads = [(it["series"], it["threads"], batches[it["mode"]]) for it in points]
        paths = verbs.Paths.start(lab.target, room)
        outcomes = paths.load(operation, size, seconds, warm_up + loads)[len(warm_up) :]
        paths.stop()
        for point, outcome in zip(points, outcomes, strict=True):
            yield point | {"fidelity": lab.target.fidelity} | {it: outcome[it] for it in MEASURES}


def judge(samples: Samples, operation: verbs.Operation, published: Gains) -> Iterator[Finding]:
    note = "Over all numbers of threads. KRCore-style also pays for passing a request to a thread."
    for mode, (higher, lower) in published.items():
        own = samples.where(mode=mode)
        for column, text, paper in [
            ("rps", "throughput is higher", 1 + higher / 100),
            ("latency_us", "latency is lower", 1 - lower / 100),
        ]:
            text = f"Swift's {mode} {operation.upper()} {text} than KRCore-style's"
            claim = claims.ratio(text, paper, own.ratio(column, "direct", "shared"), note)
            yield claims.only_on_hardware(samples, DEVICE, claim, by="RDMA in software")


def plot(samples: Samples) -> Figure:
    grid = [
        [Panel(mode.capitalize(), samples.where(mode=mode), THREADS, y) for mode in MODES]
        for y in MEASURES.items()
    ]
    return plots.panel_grid(grid, SERIES)


def tabulate(samples: Samples) -> Table:
    def cells(own: Samples) -> list[str]:
        means = (own.where(series=series).mean(it) for it in MEASURES for series in SERIES)
        return [significant(it.value) for it in means]

    rows = [
        [mode, str(threads), *cells(samples.where(mode=mode, threads=threads))]
        for mode in MODES
        for threads in samples.distinct("threads")
    ]
    columns = [f"{label}, {unit}" for unit in ("requests/s", "µs") for label in SERIES.values()]
    return Table("Mean throughput and latency", ["Mode", "Threads", *columns], rows)


def experiment(
    figure: str,
    title: str,
    section: str,
    operation: verbs.Operation,
    published: Gains,
    more: str = "",
) -> Experiment:
    return Experiment(
        id=f"swift/{figure}",
        title=title,
        source=f"{PAPER}, §{section}.",
        link=LINK,
        method=f"{METHOD}\n\n{more}".strip(),
        needs=[verbs.BASELINE],
        targets=("vm", "inventory"),
        parameters={
            "threads": [1, 2, 4, 8, 16],
            "size": 64,
            "batch": 16,
            "seconds": 0.5,
            "repeats": 10,
            "emulated": {"threads": [1, 2, 4, 8], "seconds": 0.5, "repeats": 6},
        },
        quick={
            "seconds": 0.1,
            "repeats": 5,
            "emulated": {"threads": [1, 4], "seconds": 0.1, "repeats": 4},
        },
        axes=dict([THREADS]),
        measures=MEASURES,
        measure=partial(measure, operation=operation),
        judge=partial(judge, operation=operation, published=published),
        plot=plot,
        caption="Throughput and mean latency by the number of threads. The paper's text gives only "
        "the ratios below.",
        tabulate=tabulate,
    )
