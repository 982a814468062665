"""Unmodified programs under hetero-socket."""

from collections.abc import Iterator
from dataclasses import replace

from offpath.base.errors import OffpathError
from offpath.bench.result import Result, alone, cpu_percent
from offpath.lab import Lab, afresh, sockets
from offpath.results.samples import Sample, Samples

SOCKET_SMALL, SOCKET_LARGE, CONNECTIONS = 16, 1 << 16, 1000
SOCKPERF_REPEATS = 6


@afresh
def _sockperf(lab: Lab) -> Iterator[Sample]:
    """Few and long samples: each starts slowly, and first touches a reserved buffer's pages."""
    target, seconds = lab.target, 2 * lab.parameters["seconds"]
    paths = {
        "kernel": sockets.Kernel(),
        "ours": sockets.Broker(target, "ours"),
        "reserved": sockets.Broker.reserving(target, "reserved", "16MiB"),
    }
    peers = {name: sockets.Sockperf(target, name, path) for name, path in paths.items()}
    for point in lab.sweep(series=peers):
        peer, is_timed = peers[point["series"]], point["series"] != "reserved"
        trip = peer.round_trip_us(SOCKET_SMALL, seconds) if is_timed else None
        yield point | {"us": trip, "gbps": peer.gbps(SOCKET_LARGE, seconds)}


def sockperf(lab: Lab) -> Iterator[Result]:
    repeats = min(lab.parameters["repeats"], SOCKPERF_REPEATS)
    samples = Samples(_sockperf(replace(lab, parameters={**lab.parameters, "repeats": repeats})))
    for comparison, column, other, goal in [
        ("speed of a 16 B round trip against kernel loopback", "us", "kernel", 30),
        ("throughput at 64 KiB against kernel loopback", "gbps", "kernel", 2),
        ("throughput at 64 KiB against a reserved 16 MiB buffer", "gbps", "reserved", 0.9),
    ]:
        is_time = column == "us"
        yield Result(
            name="sockperf",
            comparison=comparison,
            unit=" µs" if is_time else " GB/s",
            ours=samples.where(series="ours").mean(column).value,
            peer=samples.where(series=other).mean(column).value,
            result=samples.ratio(column, *((other, "ours") if is_time else ("ours", other))),
            at_least=goal,
        )


def connections(lab: Lab) -> Iterator[Result]:
    """Under hetero-socket. The CPU time of both ends and the broker counts from the last byte."""
    probe, held, percents = sockets.Probe(lab.target), [], []
    for point in lab.sweep(series=["ours"]):
        broker = sockets.Broker(lab.target, name := f"broker{point['repeat']}")
        with probe.crowd(broker, CONNECTIONS, sockets.MIB) as pids:
            percents.append(cpu_percent(lab, pids))
            status = broker.status()
        lab.target.stop(name)
        if status["connections"] < CONNECTIONS:
            raise OffpathError(f"only {status['connections']} connections are on the fast path")
        held.append(status["memory"] / sockets.MIB)
    comparison = f"shared memory of {CONNECTIONS:,} that have each moved 1 MiB both ways"
    yield alone("connections", comparison, " MiB", held, at_most=256)
    yield alone("connections", "share of one core while they idle", "%", percents, at_most=0.1)
