"""Figure 7: the time until a handler can use a queue pair, for cold, warm and fork starts."""

import itertools
import statistics
from collections.abc import Iterator

from offpath.base.errors import OffpathError
from offpath.lab import Experiment, Lab, Table, afresh, handlers, verbs
from offpath.lab.handlers import SCHEMES, STARTS
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER
from .control_plane import on_mlx5

TIME = ("start_ms", "Until a QP is usable (ms)")
#: From the paper's baselines, and the shares and ratios that it gives.
PUBLISHED_MS = {
    "cold": {"none": 318, "stock": 318 / 0.935, "swift": 318 / 0.99, "shared": 318 / 0.999},
    "warm": {"none": 89, "stock": 89 * 1.4, "swift": 89 * 1.022},
    "fork": {"none": 1.384, "stock": 1.384 * 25, "swift": 1.384 * 1.065, "shared": 1.403},
}
#: The paper has Swift "within approximately 6.5%" of no RDMA in every start.
CLOSE = 0.07

METHOD = """\
The orchestrator starts a Python handler on one worker, whose peer is on the other. A cold start \
makes an OCI container and a warm start a process in one; both are timed from the request to a \
function that is scaled to zero. A fork start is timed from the call of fork, as in the paper, and \
a sample is the mean of several. The time ends when the handler has a region and a connected \
queue pair. It then moves random bytes by WRITE, READ and SEND, which must come back the same.

With no RDMA the same handler process does nothing. With stock verbs it opens the device and \
connects through RDMA CM by itself, with no cache. Under Swift it takes what INIT has prepared. \
KRCore-style, it asks a broker for a share in queue pairs that are already connected; the broker \
is a process, where KRCore is in the kernel and takes a single system call. The paper's baseline \
runs cat for cold and warm starts, and its forked process has also imported NumPy. Each repeat \
deploys the app anew."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    places = (verbs.CLIENT, verbs.SERVER)
    starts = handlers.chosen_starts(lab.parameters["starts"])
    # INIT can set RDMA up beside the runtime's start only if it has a second CPU.
    cpus = verbs.offer_cpus(lab.target, 2)
    verbs.find_devices(lab.target, places)
    fidelity = verbs.mlx5_fidelity(lab.target)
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
            "start_ms": statistics.fmean(it["ready_ns"] - it[began] for it in reports) / 1e6,
            "relayed": int(reports[0]["path"] == "relayed"),
            "cpus": cpus,
            "fidelity": fidelity,
        }


def _against(samples: Samples, start: str, series: str, baseline: str = "none") -> Estimate:
    return samples.where(start=start).ratio("start_ms", series, baseline)


def _published(start: str, series: str) -> float:
    return PUBLISHED_MS[start][series] / PUBLISHED_MS[start]["none"]


def judge(samples: Samples) -> Iterator[Finding]:
    for start in filter(samples.distinct("start").__contains__, STARTS):
        note = f"The paper's takes {_published(start, 'swift') - 1:.1%} longer."
        if samples.where(start=start, relayed=1):
            note += " The driver refuses a forked child's sends, so INIT relayed its transfers."
        text = f"Swift's {start} start is close to one without RDMA"
        here = _against(samples, start, "swift")
        yield on_mlx5(samples, claims.ratio(text, 1, here, note, tolerance=CLOSE))
        if start != "cold":
            text, here = f"Stock verbs slow a {start} start down", _against(samples, start, "stock")
            yield on_mlx5(samples, claims.ratio(text, _published(start, "stock"), here))
    if samples.where(start="fork"):
        for series, other, note in [
            ("stock", "that of stock verbs", ""),
            ("shared", "the KRCore-style one", "The paper's is 1.05× KRCore's."),
        ]:
            text = f"Swift's fork start, against {other}"
            yield claims.check(text, _against(samples, "fork", "swift", series), note=note)


def plot(samples: Samples) -> Figure:
    def panel(start: str) -> plots.Bars:
        paper = [plots.Published(series, start, ms) for series, ms in PUBLISHED_MS[start].items()]
        title, own = f"{STARTS[start]} start", samples.where(start=start)
        return plots.Bars(title, own, ("start", {start: ""}), TIME, log_y=True, paper=paper)

    return plots.bar_grid([[panel(it) for it in STARTS if samples.where(start=it)]], SCHEMES)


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
    link=LINK,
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
    # Under emulation a repeat takes a minute, and gets no verdict however many there are.
    quick={"forks": 10, "repeats": 5, "emulated": {"forks": 3, "pause": 0.2, "repeats": 2}},
    axes={"start": "Start"},
    measures=dict([TIME]),
    revision=2,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The time from a request, or from the call of fork, until the handler can use a "
    "queue pair.",
    tabulate=tabulate,
)
