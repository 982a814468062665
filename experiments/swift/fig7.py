"""Figure 7: the time until a handler can use a queue pair, for cold, warm and fork starts."""

import itertools
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.errors import OffpathError
from offpath.lab import Experiment, Lab, Table, handlers, load, verbs
from offpath.lab.handlers import SCHEMES, STARTS
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample, Samples

from . import PAPER
from .control_plane import DEVICE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TIME = ("start_ms", "Until a QP is usable (ms)")

METHOD = """\
The orchestrator starts a Python handler on one worker, whose peer is on the other. A cold start \
makes an OCI container and a warm start a process in one; both are timed from the request to a \
function that is scaled to zero. A fork start is timed from the call of fork, as in the paper, and \
a sample is the median of several. The time ends when the handler has a region and a connected \
queue pair. It then moves random bytes by WRITE, READ and SEND, which must come back the same.

With no RDMA the same handler process does nothing. With stock verbs it opens the device and \
connects through RDMA CM by itself, with no cache. Under Swift it takes what INIT has prepared. \
KRCore-style, it asks a broker for a share in queue pairs that are already connected; the broker \
is a process, where KRCore is in the kernel and takes a single system call. The paper's baseline \
runs cat for cold and warm starts, and its forked process has also imported NumPy."""


def measure(lab: Lab) -> Iterator[Sample]:
    lab, places = lab.adapted(), (verbs.CLIENT, verbs.SERVER)
    starts = handlers.chosen_starts(lab.parameters["starts"])
    # INIT can set RDMA up beside the runtime's start only if it has a second CPU.
    cpus = verbs.offer_cpus(lab.target, 2)
    verbs.find_devices(lab.target, places)
    app = handlers.App.deploy(lab.target, *places, itertools.product(SCHEMES, starts))
    app.call([(it, "fork") for it in SCHEMES if "fork" in starts], 0)
    for point in lab.sweep(start=starts, series=SCHEMES):
        function, is_fork = (point["series"], point["start"]), point["start"] == "fork"
        count = lab.parameters["forks"] if is_fork else 1
        reports = app.call([function] * count, lab.parameters["pause"])
        for it in reports:
            if "error" in it or (it["path"] != "none" and it["verified"] != handlers.OPERATIONS):
                raise OffpathError(f"{' '.join(function)} has failed: {it}")
            if not is_fork and it["loaded_ns"] < it["asked_ns"]:
                raise OffpathError(f"{' '.join(function)} was answered by an older process")
        began = "forked_ns" if is_fork else "asked_ns"
        yield point | {
            "start_ms": statistics.median(it["ready_ns"] - it[began] for it in reports) / 1e6,
            "relayed": int(reports[0]["path"] == "relayed"),
            "cpus": cpus,
            "fidelity": lab.target.fidelity,
        }


def _against(samples: Samples, start: str, series: str, baseline: str = "none") -> Estimate:
    return samples.where(start=start).ratio("start_ms", series, baseline)


def judge(samples: Samples) -> Iterator[Claim]:
    relayed = "The driver refuses a forked child's sends, so INIT relayed its transfers."
    note = relayed if samples.where(relayed=1) else ""
    starts = samples.distinct("start")
    for start in filter(starts.__contains__, STARTS):
        text, here = (
            f"Swift's {start} start is close to one without RDMA",
            _against(samples, start, "swift"),
        )
        close = claims.within(text, "within 6.5%", here, at_most=1.065, unit="×")
        yield claims.unless_emulated(samples, DEVICE, close)
    for start, paper in {"warm": 1.4, "fork": 25}.items():
        if start not in starts:
            continue
        text = f"Stock verbs slow a {start} start down"
        slower = claims.ratio(text, paper, _against(samples, start, "stock"))
        yield claims.only_on_hardware(samples, DEVICE, slower)
    yield claims.order(
        "Swift's fork start is shorter than that of stock verbs",
        samples.where(start="fork"),
        "start_ms",
        {it: SCHEMES[it] for it in ("swift", "stock")},
        note,
    )
    here = _against(samples, "fork", "swift", "shared")
    text = "Swift's fork start is close to the KRCore-style one"
    close = claims.within(text, "5.1% slower", here, at_most=1.065, unit="×")
    yield claims.unless_emulated(samples, DEVICE, close)


def plot(samples: Samples) -> "Figure":
    panels = [
        plots.Bars(f"{label} start", samples, ("start", {start: ""}), TIME, log_y=start == "fork")
        for start, label in STARTS.items()
        if samples.where(start=start)
    ]
    return plots.bar_grid([panels], SCHEMES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [
            STARTS[start],
            SCHEMES[series] + (", relayed" if own.where(relayed=1) else ""),
            own.mean("start_ms").describe(),
            _against(samples, start, series).describe("×") if series != "none" else "",
        ]
        for start, series in itertools.product(STARTS, SCHEMES)
        if (own := samples.where(start=start, series=series))
    ]
    return Table("Mean start", ["Start", "Scheme", TIME[1], "Against no RDMA"], rows)


EXPERIMENT = Experiment(
    id="swift/fig7",
    title="Cold, warm and fork start until a queue pair is usable",
    source=f"{PAPER}, §5.3.",
    method=METHOD,
    needs=handlers.NEEDS,
    targets=("vm", "inventory"),
    parameters={
        "starts": list(STARTS),
        "forks": 50,
        "pause": 0.05,
        "repeats": 10,
        "emulated": {"forks": 9, "pause": 0.3, "repeats": 5},
    },
    quick={"forks": 10, "repeats": 3, "emulated": {"forks": 3, "pause": 0.2, "repeats": 3}},
    axes={"start": "Start"},
    measures=dict([TIME]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
