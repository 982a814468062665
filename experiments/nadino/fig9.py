"""Figure 9: the round trip of a descriptor between functions and their engine, by channel."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath import apps
from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples
from offpath.targets import Place
from offpath.targets.target import own_pid

from . import PAPER, sk_msg
from .sk_msg import SK_MSG

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ON_HOST = {"tcp": "TCP", "event": "Event ring", "polled": "Polled ring", SK_MSG: "SK_MSG"}
TO_DPU = {"tcp-dpu": "TCP to the DPU", "comch-event": "Comch-E", "comch-poll": "Comch-P"}
SERIES = ON_HOST | TO_DPU
#: Each series' channel, and how its functions wait. The engine always polls, as in the paper.
SET_UPS = {
    "tcp": ("tcp", "sleep"),
    "event": ("ring", "sleep"),
    "polled": ("ring", "poll"),
    SK_MSG: (SK_MSG, "sleep"),
    "tcp-dpu": ("tcp", "sleep"),
    "comch-event": ("comch-event", "sleep"),
    "comch-poll": ("comch-poll", "poll"),
}
PROGRAM = "offpath-bench-channel"
METHOD = """\
Each function is a process that sends one 16-byte descriptor at a time to the node's engine and \
waits for one back. It does so by calling itself, so the times include the function library and \
the engine's routing, but no payload is touched. The round trip is the mean: functions × time ÷ \
round trips. Every sample is a fresh deployment.

The engine polls. Functions on the polled ring do too; all others sleep in epoll. The paper's \
claims were measured on DOCA Comch, across PCIe. Here they are judged on its analogues in shared \
memory: the event ring for Comch-E and the polled ring for Comch-P. TCP is on loopback, and SK_MSG \
is the same pair of sockets with an eBPF program that bypasses TCP. The engine is pinned to one of \
this machine's cores, and the functions share the rest.

On an inventory those series run on the first worker. If it has a DPU, there are also series whose \
engine runs there, unpinned. TCP then crosses the inventory's `link`."""


def _app(series: str, functions: int, seconds: float, cores: int) -> apps.Manifest:
    channel, wait = SET_UPS[series]
    player = {"command": ["taskset", f"{cores:x}", PROGRAM, "player"], "wait": wait}
    referee = {"command": [PROGRAM, "referee", str(functions), str(seconds)], "wait": "sleep"}
    return {
        "network": {"channel": channel, "wait": "poll", "local_calls": "engine"},
        "tenants": {"bench": {"buffer_size": 64, "hugepages": False}},
        "functions": {"referee": referee, **{f"player{it}": player for it in range(functions)}},
    }


def _runnable(lab: Lab) -> list[str]:
    if lab.target.has_dpu and lab.target.fabric == "doca":
        return sk_msg.runnable(lab, SERIES)
    lab.missing["Comch-E, Comch-P"] = "need a BlueField."
    return sk_msg.runnable(lab, ON_HOST) + (["tcp-dpu"] if lab.target.has_dpu else [])


def measure(lab: Lab) -> Iterator[Sample]:
    seconds, worker = lab.parameters["seconds"], Place(0)
    # Masks of cores. Left alone, the kernel may have two pollers take turns on one.
    allowed = int(lab.target.run(["sh", "-c", "taskset -p $$"], place=worker).split()[-1], 16)
    engine = allowed & -allowed
    rest, cores = allowed - engine or allowed, allowed.bit_count()
    for point in lab.sweep(functions=lab.parameters["functions"], series=_runnable(lab)):
        # Idle pollers would take cores from the series that is being measured.
        name = point["series"]
        manifest = _app(name, point["functions"], seconds, rest)
        if name in TO_DPU:
            lab.target.deploy(name, manifest)
        else:
            pid = own_pid(lab.target.deploy_on_hosts(name, manifest).pids["engine"][0])
            lab.target.run(["taskset", "-p", f"{engine:x}", str(pid)], place=worker)
        rate = int(lab.target.await_output(name, r"round trips: (\d+)\n")) / seconds
        lab.target.stop(name)
        yield point | {"cores": cores, "rate": rate, "rtt_us": 1e6 * point["functions"] / rate}


def _overload(samples: Samples) -> Claim:
    text = "Polling overloads when functions outnumber their cores, and falls behind events"
    cores = samples.distinct("cores")[0]
    crowded = Samples(sample for sample in samples if sample["functions"] >= cores)
    if not crowded:
        reason = f"With {cores} cores, every function had one to itself."
        return claims.not_measured(text, "beyond six functions", reason)
    slowdown = crowded.ratio("rtt_us", "polled", "event").describe("×")
    note = (
        f"In the paper that is beyond six functions; here beyond {cores - 1}, where the polled "
        f"ring takes {slowdown} as long. Pollers that share a core wait whole time slices, "
        "which a mean hides. The paper blames an epoll inside Comch-P; rings have none."
    )
    return claims.order(
        text, crowded, "rtt_us", {it: SERIES[it] for it in ("event", "polled")}, note
    )


def _across_pcie(samples: Samples) -> Iterator[Claim]:
    if not samples.where(series="comch-poll"):
        text = "Comch-P and Comch-E themselves beat TCP across PCIe"
        yield claims.needs_hardware(text, "over 8×; 2.7–3.8×", "a BlueField")
        return
    note = "TCP crosses the inventory's `link`, which by default is the slow tmfifo."
    polled = samples.where(functions=1).ratio("rtt_us", "tcp-dpu", "comch-poll")
    text = "Comch-P beats TCP across PCIe"
    yield claims.within(text, "over 8×", polled, at_least=8, unit="×", note=note)
    events = samples.ratio("rtt_us", "tcp-dpu", "comch-event")
    yield claims.ratio("Comch-E beats TCP across PCIe", (2.7, 3.8), events, note)


def judge(samples: Samples) -> Iterator[Claim]:
    yield claims.within(
        "A polled channel's round trip is shorter than TCP's",
        "over 8×",
        samples.where(functions=1).ratio("rtt_us", "tcp", "polled"),
        at_least=8,
        unit="×",
        note="The polled ring in place of Comch-P, with one function.",
    )
    yield _overload(samples)
    yield claims.ratio(
        "An event-driven channel's round trip is shorter than TCP's",
        (2.7, 3.8),
        samples.ratio("rtt_us", "tcp", "event"),
        "The event ring in place of Comch-E; geometric mean over the numbers of functions.",
    )
    yield from _across_pcie(samples)


def plot(samples: Samples) -> "Figure":
    x = ("functions", "Functions")
    latency = plots.Panel("Latency", samples, x, ("rtt_us", "Round trip (µs)"), log_y=True)
    rate = plots.Panel("Throughput", samples, x, ("rate", "Round trips a second"), log_y=True)
    return plots.panel_grid([[latency, rate]], SERIES)


def tabulate(samples: Samples) -> Table:
    counts = samples.distinct("functions")
    rows = [
        [label]
        + [
            significant(samples.where(series=name, functions=it).mean("rtt_us").value)
            for it in counts
        ]
        for name, label in sk_msg.measured(samples, SERIES).items()
    ]
    return Table("Mean round trip in microseconds", ["Functions", *map(str, counts)], rows)


EXPERIMENT = Experiment(
    id="nadino/fig9",
    title="Descriptor channels, round trip and rate",
    source=f"{PAPER}, §3.5.4.",
    method=METHOD,
    needs=[PROGRAM, "taskset"],
    parameters={"functions": [1, 2, 4, 6, 8, 10], "seconds": 0.45, "repeats": 5},
    quick={"functions": [1, 2, 4, 8], "seconds": 0.05, "repeats": 8},
    axes={"functions": "Functions"},
    measures={"rtt_us": "Round trip (µs)", "rate": "Round trips a second"},
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
