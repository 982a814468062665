"""Figure 12: hetero-socket's latency, throughput and memory, beside its alternatives."""

import math
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, sockets
from offpath.lab.worker import Worker
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import LINK, PAPER, split

SERIES = {
    "kernel": "Kernel TCP",
    "elastic": "Elastic",
    "256KiB": "Reserved 256 KiB",
    "1MiB": "Reserved 1 MiB",
    "16MiB": "Reserved 16 MiB",
}
#: With the server on the DPU.
ACROSS = {
    "tcp": "To the DPU, kernel TCP",
    "rdma": "To the DPU, RDMA",
    "window": "To the DPU, shared memory",
}
RESERVED = {"256KiB": 256 << 10, "1MiB": 1 << 20, "16MiB": 16 << 20}
SIZE = ("size", "Message (bytes)")
LATENCY, RATE = ("rtt_us", "Round trip (µs)"), ("gbps", "Throughput (GB/s)")
MEMORY = ("memory_mib", "Shared memory of all the connections (MiB)")
#: Where the paper's small messages end, and its large ones.
SMALL, LARGE = 2 << 10, 256 << 10
#: The sizes at which the paper says how many times shorter a round trip is than the kernel's.
FASTER = {
    16: ("16 B", 31.9),
    SMALL: ("2 KB", 10.1),
    8 << 10: ("8 KB", 13.2),
    LARGE: ("256 KB", 2.1),
}
CXL = "a CXL memory device"

METHOD = """\
A client and a server, each pinned to a core, make the blocking calls of LMBench's lat_tcp and \
bw_tcp on one connection over loopback. Throughput counts until the last byte has arrived, and the \
kernel may merge small writes. Elastic is hetero-socket's default: a private record of 64 KiB for \
each direction and an arena of 128 MiB. A reserved series has a record of that size for each \
direction, and no arena. Every repeat has new brokers and servers. Every sample is a new \
connection, warmed up for a quarter of its length. Before that, every page of a reserved buffer is \
touched, as if it were pinned.

With a DPU, more series have their server there: on kernel TCP, on RDMA, and on a window of memory \
that both sides map. That window counts as CXL if Linux has it under a CXL root.

Memory is taken once for each series, as it does not vary: so many connections each have 1 MiB \
echoed and stay open. It is the shared memory that is really held. A page of a reserved buffer \
counts only once it has been written, where the paper counts all 16 MB as pinned."""


def _path(host: Target, series: str, name: str) -> sockets.Broker:
    fixed = [] if series == "elastic" else ["--record", series, "--arena", "0"]
    return sockets.Broker(host, name, [*fixed, *sockets.patience(host)])


def _memory(lab: Lab, host: Target, probe: sockets.Probe, series: str) -> float:
    broker = _path(host, series, name := f"{series}-crowd")
    with probe.crowd(broker, lab.parameters["connections"], sockets.MIB):
        held = broker.status()["memory"]
    host.stop(name)
    return held / sockets.MIB


def _is_cxl(host: Target, window: str) -> bool:
    """ACPI0017 is the root of all CXL devices."""
    script = 'readlink -f "/sys/dev/char/$(stat -Lc %Hr:%Lr "$0")" || true'
    return "/ACPI0017:" in host.run(["sh", "-c", script, window])


def _across(worker: Worker) -> dict[str, sockets.Kernel]:
    paths, options = {"tcp": sockets.Kernel()}, sockets.patience(worker.target)
    if sockets.has_rdma(worker):
        paths["rdma"] = sockets.Pair(worker, "rdma", None, options)
    if window := worker.target.window():
        paths["window"] = sockets.Pair(worker, "window", window, options)
    return paths


@afresh
def _speeds(lab: Lab) -> Iterator[Sample]:
    worker = Worker(lab.target)
    host, window = worker.host, lab.target.window()
    probes = {it: sockets.Probe(it) for it in {host, worker.dpu}}
    paths = {it: sockets.Kernel() if it == "kernel" else _path(host, it, it) for it in SERIES}
    paths |= _across(worker) if worker.model else {}
    # The claims about a device are about CXL, whatever the DPU is.
    is_cxl = worker.fidelity != "emulated" and window and _is_cxl(host, window)
    if worker.fidelity != "emulated":
        lab.target.fidelity = "hardware" if is_cxl else "software"
    if is_cxl:
        lab.missing.pop("CXL", None)
    (near, far), addresses = sockets.two_cores(host), {}
    for series, path in paths.items():
        machine, core = (worker.dpu, []) if series in ACROSS else (host, far)
        addresses[series] = address = machine.reserve_address()
        server = [*core, *path.prefix, *probes[machine].command("serve", address)]
        machine.start(f"{series}-server", server, address)

    for point in lab.sweep(size=lab.parameters["sizes"], series=paths):
        series, found = point["series"], {}
        lap = RESERVED.get(series, 0)
        order = point["size"], lab.parameters["seconds"], lap
        for mode, (column, _) in {"latency": LATENCY, "throughput": RATE}.items():
            client = probes[host].command(mode, addresses[series], *order)
            with paths[series].carrying(2 * lap + point["size"]):
                found[column] = float(host.run([*near, *paths[series].prefix, *client]))
        yield point | found | {"fidelity": worker.fidelity}


def measure(lab: Lab) -> Iterator[Sample]:
    lab = lab.adapted()
    host = Worker(lab.target, uses_dpu=False).host
    probe, connections = sockets.Probe(host), lab.parameters["connections"]
    memory = {series: _memory(lab, host, probe, series) for series in SERIES if series != "kernel"}
    for row in _speeds(lab):
        yield {**row, "connections": connections, "memory_mib": memory.get(row["series"], 0)}


def _between(samples: Samples, least: int, most: float) -> Samples:
    return Samples(row for row in samples if least <= row["size"] <= most)


def _latency(samples: Samples) -> Iterator[Finding]:
    def faster(size: int) -> Estimate:
        return samples.where(size=size).ratio("rtt_us", "kernel", "elastic")

    for size, (label, paper) in FASTER.items():
        text = f"A round trip of {label} is faster than the kernel's"
        if size not in samples.distinct("size"):
            yield claims.not_measured(text, f"{paper}×", "That size was left out.")
        elif size in {min(FASTER), max(FASTER)}:
            yield claims.ratio(text, paper, faster(size))
        else:
            note = f"The paper has {paper}×, in the sentence that is scored at its two ends."
            yield claims.check(text, faster(size), note=note)
    text = "A round trip across CXL takes about as long as one within the host"
    if samples.where(series="window"):
        claim = claims.ratio(text, 1, samples.ratio("rtt_us", "window", "elastic"), tolerance=0.25)
        yield claims.only_on_hardware(samples, CXL, claim, "a window that is not CXL")
    else:
        yield claims.needs_hardware(text, "comparable", CXL)
    if samples.where(series="rdma"):
        text = "A round trip to the DPU is faster by RDMA than by kernel TCP"
        yield claims.check(text, samples.ratio("rtt_us", "tcp", "rdma"))


def _throughput(samples: Samples) -> Iterator[Claim]:
    small, large = _between(samples, 1, SMALL), _between(samples, SMALL + 1, LARGE)
    note = "The geometric mean over the sizes."
    for kind, own, span in [("small", small, (1.9, 2.9)), ("large", large, (4.8, 6.3))]:
        if own:
            text = f"Throughput with {kind} messages is above the kernel's"
            yield claims.ratio(text, span, own.ratio("gbps", "elastic", "kernel"), note)
    text = "Throughput across CXL is above that of the kernel on one host"
    series = "window" if samples.where(series="window") else "elastic"
    claim = claims.ratio(text, (1.4, 4.4), samples.ratio("gbps", series, "kernel"), note)
    yield claims.only_on_hardware(samples, CXL, claim, "the host's own memory")
    if large:
        text = "With large messages, elastic buffers are as fast as a reserved 16 MB"
        yield claims.ratio(text, 1, large.ratio("gbps", "elastic", "16MiB"), note, tolerance=0.1)
    if largest := samples.where(size=LARGE):
        text = "With the largest messages, a reserved 16 MB beats a reserved 256 KB"
        note = "The paper says more than twice."
        yield claims.ratio(text, 2, largest.ratio("gbps", "16MiB", "256KiB"), note)


def _held(samples: Samples, series: str) -> float:
    return float(samples.where(series=series).distinct("memory_mib")[0])


def judge(samples: Samples) -> Iterator[Finding]:
    for timed in (_latency, _throughput):
        yield from claims.about_time(timed)(samples)
    yield claims.ratio(
        "Elastic buffers take less memory than a reserved 16 MB",
        64,
        estimates.exact(_held(samples, "16MiB") / _held(samples, "elastic")),
        f"Held by {samples.distinct('connections')[0]:,} connections, counted once. Only the pages "
        "that 1 MiB each way has touched count, and the paper counts every reserved page.",
    )


def plot(samples: Samples) -> Figure:
    halves = {"Small": _between(samples, 1, SMALL), "Large": _between(samples, SMALL + 1, math.inf)}
    rows = [
        [Panel(f"{it} messages", own, SIZE, y, log_y=True) for it, own in halves.items() if own]
        for y in (LATENCY, RATE)
    ]
    return plots.panel_grid(rows, SERIES | ACROSS)


def tabulate(samples: Samples) -> Table:
    least, *_, most = samples.distinct("size")
    cells = [(least, "rtt_us"), (most, "rtt_us"), (least, "gbps"), (most, "gbps")]
    rows = [
        [
            label,
            *(significant(own.where(size=size).mean(column).value) for size, column in cells),
            significant(held) if (held := _held(samples, series)) else "",
        ]
        for series, label in (SERIES | ACROSS).items()
        if (own := samples.where(series=series))
    ]
    header = [f"{'µs' if column == 'rtt_us' else 'GB/s'} at {size:,} B" for size, column in cells]
    crowd = f"MiB for {samples.distinct('connections')[0]:,} connections"
    return Table("Round trip, throughput and shared memory", ["", *header, crowd], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig12",
    title="hetero-socket's latency, throughput and memory",
    source=f"{PAPER}, §6.1.",
    link=LINK,
    method=METHOD,
    needs=[sockets.PROGRAM, "taskset"],
    needs_here=["cc"],
    targets=split.TARGETS,
    vm_parts=split.VM_PARTS,
    parameters={
        "sizes": [16, 128, 512, SMALL, 8 << 10, 64 << 10, LARGE],
        "seconds": 0.2,
        "connections": 1000,
        "repeats": 12,
        "emulated": {"sizes": [16, LARGE], "seconds": 2.0, "connections": 10, "repeats": 2},
    },
    quick={"sizes": list(FASTER), "seconds": 0.04, "repeats": 10},
    missing={"CXL": f"it needs {CXL}."},
    axes=dict([SIZE]),
    measures=dict([LATENCY, RATE, MEMORY]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The round trip and the throughput of one connection, by message size.",
    tabulate=tabulate,
    revision=2,
)
