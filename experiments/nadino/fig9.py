"""Figure 9: the round trip of a descriptor between functions and their engine, by channel."""

from collections.abc import Iterator

from offpath import apps
from offpath.lab import Experiment, Lab, Table
from offpath.results import Figure, claims, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples
from offpath.targets import Place
from offpath.targets.target import own_pid

from . import LINK, PAPER, sk_msg
from .sk_msg import SK_MSG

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
DEVICE = "a BlueField, for Comch"
#: The most functions that Comch-P serves in the paper before it overloads.
MOST_POLLERS = 6
METHOD = """\
Each function is a process that sends one 16-byte descriptor at a time to the node's engine and \
waits for one back. It does so by calling itself, so the times include the function library and \
the engine's routing, but no payload is touched. The round trip is the mean: functions × time ÷ \
round trips. Every sample is a fresh deployment.

The engine polls. Functions on the polled ring do too; all others sleep in epoll. The paper's \
claims were measured on DOCA Comch, across PCIe. Without it they are not judged, and rings in \
shared memory stand in: the event ring for Comch-E, the polled one for Comch-P. TCP is on \
loopback, and SK_MSG is the same pair of sockets with an eBPF program that bypasses TCP. The \
engine is pinned to one of this machine's cores, and the functions share the rest.

On an inventory those series run on the first worker. If it has a DPU, there are also series whose \
engine runs there, unpinned. TCP then crosses the card's data ports, as in the paper."""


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
    if lab.target.has_doca():
        return sk_msg.runnable(lab, SERIES)
    lab.missing["Comch-E, Comch-P"] = "need a BlueField with DOCA."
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


def _claims(samples: Samples, tcp: str, event: str, polled: str) -> Iterator[Claim]:
    yield claims.ratio(
        "Comch-P's round trip is shorter than TCP's",
        8,
        samples.where(functions=1).ratio("rtt_us", tcp, polled),
        "With one function. The paper says “over 8×”.",
    )
    yield claims.ratio(
        "Comch-E's round trip is shorter than TCP's",
        (2.7, 3.8),
        samples.ratio("rtt_us", tcp, event),
        "Geometric mean over the numbers of functions.",
    )
    most = max(samples.distinct("functions"))
    text, paper = "Comch-P overloads beyond six functions", "it overloads"
    if most <= MOST_POLLERS or not samples.where(functions=MOST_POLLERS):
        yield claims.not_measured(text, paper, "The sweep must have six functions, and more.")
        return
    change = samples.where(series=polled).ratio("rate", most, MOST_POLLERS, by="functions")
    note = f"The rate with {most} against six. The paper blames an epoll inside Comch-P."
    yield claims.within(text, paper, change, at_most=1, unit="×", note=note)


def judge(samples: Samples) -> Iterator[Finding]:
    if samples.where(series="comch-poll"):
        yield from _claims(samples, "tcp-dpu", "comch-event", "comch-poll")
    else:
        for claim in _claims(samples, "tcp", "event", "polled"):
            yield claims.stood_in(claim, DEVICE, "rings in shared memory")
    if samples.where(series=SK_MSG):
        lag = samples.ratio("rtt_us", SK_MSG, "event")
        yield claims.check("SK_MSG's round trip against the event ring's", lag)


def plot(samples: Samples) -> Figure:
    in_ms = Samples({**sample, "rtt_ms": sample["rtt_us"] / 1000} for sample in samples)
    measures = {
        "Latency": ("rtt_ms", "Round trip (ms)"),
        "Throughput": ("rate", "Round trips a second"),
    }
    x = ("functions", "Functions")
    panels = [plots.Panel(title, in_ms, x, y, "linear", True) for title, y in measures.items()]
    return plots.panel_grid([panels], SERIES)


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
    link=LINK,
    caption="Functions exchange 16-byte descriptors with one polling engine, over each channel.",
    method=METHOD,
    needs=[PROGRAM, "taskset"],
    parameters={"functions": [1, 2, 4, 6, 8, 10], "seconds": 0.45, "repeats": 5},
    quick={"functions": [1, 2, 6, 8], "seconds": 0.1, "repeats": 5},
    axes={"functions": "Functions"},
    measures={"rtt_us": "Round trip (µs)", "rate": "Round trips a second"},
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
