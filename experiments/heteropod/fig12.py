"""Figure 12: hetero-socket's latency, throughput and memory, beside its alternatives."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, sockets
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import PAPER

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {
    "kernel": "Kernel TCP",
    "elastic": "Elastic",
    "256KiB": "Reserved 256 KiB",
    "1MiB": "Reserved 1 MiB",
    "16MiB": "Reserved 16 MiB",
}
RESERVED = {"256KiB": 256 << 10, "1MiB": 1 << 20, "16MiB": 16 << 20}
SIZE = ("size", "Message (bytes)")
LATENCY, RATE = ("rtt_us", "Round trip (µs)"), ("gbps", "Throughput (GB/s)")
MEMORY = ("memory_mib", "Shared memory of all the connections (MiB)")
#: Where the paper's small messages end, and its large ones.
SMALL, LARGE = 2 << 10, 256 << 10

METHOD = """\
A client and a server, each pinned to a core, make the blocking calls of LMBench's lat_tcp and \
bw_tcp on one connection over loopback. Throughput counts until the last byte has arrived, and the \
kernel may merge small writes. Elastic is hetero-socket's default: a private record of 64 KiB for \
each direction and an arena of 128 MiB. A reserved series has a record of that size for each \
direction, and no arena. Every sample is a new connection, warmed up for a quarter of its length. \
Before that, every page of a reserved buffer is touched, as if it were pinned.

Memory is taken once for each series, as it does not vary: so many connections each have 1 MiB \
echoed and stay open. It is the shared memory that is really held. A page of a reserved buffer \
counts only once it has been written, where the paper counts all 16 MB as pinned."""


def _path(target: Target, series: str, name: str) -> sockets.Broker:
    if series == "elastic":
        return sockets.Broker(target, name)
    return sockets.Broker.reserving(target, name, series)


def _memory(lab: Lab, probe: sockets.Probe, series: str) -> float:
    broker = _path(lab.target, series, name := f"{series}-crowd")
    with probe.crowd(broker, lab.parameters["connections"], sockets.MIB):
        held = broker.status()["memory"]
    lab.target.stop(name)
    return held / sockets.MIB


def measure(lab: Lab) -> Iterator[Sample]:
    target, probe = lab.target, sockets.Probe(lab.target)
    brokers = {series: _path(target, series, series) for series in SERIES if series != "kernel"}
    memory = {series: _memory(lab, probe, series) for series in brokers}
    paths = {"kernel": sockets.Kernel(), **brokers}
    addresses = {series: target.reserve_address() for series in SERIES}
    near, far = sockets.two_cores(target)
    for series, address in addresses.items():
        server = [*far, *paths[series].prefix, *probe.command("serve", address)]
        target.start(f"{series}-server", server, address)

    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        series, found = point["series"], {}
        lap = RESERVED.get(series, 0)
        order = point["size"], lab.parameters["seconds"], lap
        for mode, (column, _) in {"latency": LATENCY, "throughput": RATE}.items():
            client = probe.command(mode, addresses[series], *order)
            with paths[series].carrying(2 * lap + point["size"]):
                found[column] = float(target.run([*near, *paths[series].prefix, *client]))
        held = {"connections": lab.parameters["connections"], "memory_mib": memory.get(series, 0)}
        yield point | found | held


def _between(samples: Samples, least: int, most: int) -> Samples:
    return Samples(row for row in samples if least <= row["size"] <= most)


def judge(samples: Samples) -> Iterator[Claim]:
    for size, label, paper in [(16, "16 B", 31.9), (SMALL, "2 KB", 10.1), (LARGE, "256 KB", 2.1)]:
        faster = samples.where(size=size).ratio("rtt_us", "kernel", "elastic")
        yield claims.ratio(f"A round trip of {label} is faster than the kernel's", paper, faster)
    small, large = _between(samples, 1, SMALL), _between(samples, SMALL + 1, LARGE)
    note = "The geometric mean over the sizes."
    for kind, own, span in [("small", small, (1.9, 2.9)), ("large", large, (4.8, 6.3))]:
        text = f"Throughput with {kind} messages is above the kernel's"
        yield claims.ratio(text, span, own.ratio("gbps", "elastic", "kernel"), note)
    yield claims.within(
        "With large messages, elastic buffers keep up with a reserved 16 MB",
        "almost the same",
        large.ratio("gbps", "elastic", "16MiB"),
        at_least=0.9,
        unit="×",
        note=note,
    )
    yield claims.ratio(
        "With the largest messages, a reserved 16 MB beats a reserved 256 KB",
        2,
        samples.where(size=LARGE).ratio("gbps", "16MiB", "256KiB"),
    )
    yield claims.ratio(
        "Elastic buffers take less memory than a reserved 16 MB",
        64,
        samples.ratio("memory_mib", "16MiB", "elastic"),
        f"Held by {samples.distinct('connections')[0]:,} connections. Only the pages that 1 MiB "
        "each way has touched count, and the paper counts every reserved page.",
    )
    text = "Throughput across CXL is above that of the kernel on one host"
    yield claims.needs_hardware(text, "1.4–4.4×", "a CXL memory device")


def plot(samples: Samples) -> "Figure":
    latency = Panel("Latency", samples, SIZE, LATENCY, log_y=True)
    rate = Panel("Throughput", samples, SIZE, RATE, log_y=True)
    return plots.panel_grid([[latency, rate]], SERIES)


def tabulate(samples: Samples) -> Table:
    least, *_, most = samples.distinct("size")
    cells = [(least, "rtt_us"), (most, "rtt_us"), (least, "gbps"), (most, "gbps")]
    rows = [
        [
            label,
            *(significant(own.where(size=size).mean(column).value) for size, column in cells),
            significant(held) if (held := own.mean("memory_mib").value) else "",
        ]
        for series, label in SERIES.items()
        if (own := samples.where(series=series))
    ]
    header = [f"{'µs' if column == 'rtt_us' else 'GB/s'} at {size:,} B" for size, column in cells]
    crowd = f"MiB for {samples.distinct('connections')[0]:,} connections"
    return Table("Round trip, throughput and shared memory", ["", *header, crowd], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig12",
    title="hetero-socket's latency, throughput and memory",
    source=f"{PAPER}, §6.1.",
    method=METHOD,
    needs=[sockets.PROGRAM, "cc", "taskset"],
    stays_here=True,
    parameters={
        "sizes": [16, 128, 512, SMALL, 8 << 10, 64 << 10, LARGE],
        "seconds": 0.2,
        "connections": 1000,
        "repeats": 5,
    },
    quick={"sizes": [16, SMALL, LARGE], "seconds": 0.05, "connections": 100, "repeats": 7},
    missing={"CXL": "it needs a CXL memory device."},
    axes=dict([SIZE]),
    measures=dict([LATENCY, RATE, MEMORY]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
