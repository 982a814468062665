"""Figure 11: an engine that leaves payloads in host memory, against one that stages them."""

from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Lab, afresh
from offpath.results import Figure, claims, plots
from offpath.results.claims import Claim
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples
from offpath.targets.target import Unsupported

from . import LINK, PAPER, bluefield, echo

SERIES = {"off-path": "Off-path", "on-path": "On-path"}
#: The payload with which the paper varies concurrency.
KIB = 1024
DEVICE = "two BlueFields, for their DMA engines"

METHOD = f"""\
{echo.METHOD}

On-path, each engine copies every payload between the tenant's pool and memory of its own, which \
is all that the fabric touches. Here the engine's CPU makes that copy. In the paper the DPU's DMA \
engine does, and it is that engine's saturation that holds on-path back at high concurrency."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    target = lab.target
    if target.has_dpu and target.fabric == "doca" and not target.has_doca():
        raise Unsupported("on-path needs DOCA's DMA; install DOCA on the workers and their DPUs")
    echoes = {mode: echo.deploy(lab, mode, mode=mode) for mode in SERIES}
    by_size = [(size, 1) for size in lab.parameters["sizes"]]
    by_concurrency = [(KIB, in_flight) for in_flight in lab.parameters["in_flight"]]
    return echo.sweep(lab, echoes, by_size + by_concurrency, bluefield.fidelity(target))


def judge(samples: Samples) -> Iterator[Claim]:
    axes, note = ["size", "in_flight"], "At the payload and concurrency where the gap is widest."
    for claim in [
        claims.ratio(
            "Off-path serves more requests than on-path, by up to",
            1.3,
            samples.extreme_ratio(max, "rps", "off-path", "on-path", over=axes),
            note,
        ),
        claims.ratio(
            "Off-path takes less time than on-path",
            0.8,
            samples.extreme_ratio(min, "latency_us", "off-path", "on-path", over=axes),
            note,
        ),
        claims.ratio(
            "At low concurrency on-path is close to off-path",
            1,
            samples.where(size=KIB, in_flight=1).ratio("rps", "off-path", "on-path"),
            "At 1 KiB with one in flight. “Close” is taken as a third of the paper's widest gap.",
            tolerance=0.1,
        ),
    ]:
        yield claims.only_on_hardware(samples, DEVICE, claim, "a copy by the engine's CPU")


def plot(samples: Samples) -> Figure:
    in_flight = ("in_flight", "Requests in flight")
    rows = [
        [
            Panel("One request in flight", samples.where(in_flight=1), echo.SIZE, measure),
            Panel("1 KiB payloads", samples.where(size=KIB), in_flight, measure),
        ]
        for measure in (echo.RATE, echo.LATENCY)
    ]
    return plots.panel_grid(rows, SERIES)


EXPERIMENT = Experiment(
    id="nadino/fig11",
    title="Off-path against on-path",
    source=f"{PAPER}, §4.1.1.",
    link=LINK,
    caption="An echo whose payloads stay in the pool, and one whose payloads each engine stages.",
    revision=2,
    method=METHOD,
    targets=echo.TARGETS,
    needs=["offpath-load"],
    parameters={
        "sizes": [64, 256, KIB, 4096, 16384, 65536],
        "in_flight": [1, 4, 16, 64, 128],
        "seconds": 0.4,
        "repeats": 8,
        "emulated": {
            "sizes": [64, KIB, 16384],
            "in_flight": [1, 8, 64],
            "seconds": 2,
            "repeats": 4,
        },
    },
    quick={
        "seconds": 0.1,
        "repeats": 6,
        "emulated": {"sizes": [KIB, 16384], "in_flight": [1, 16], "seconds": 0.6, "repeats": 3},
    },
    axes=echo.AXES,
    measures=echo.MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=partial(echo.tabulate, series=SERIES),
)
