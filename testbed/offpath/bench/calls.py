"""Calls between functions, through the engines and within a pool."""

import os
import time
from collections.abc import Callable, Iterator

from offpath.base.errors import OffpathError
from offpath.bench.result import Result, beside
from offpath.lab import Lab, afresh, load
from offpath.results.samples import Sample, Samples

IN_FLIGHT = 64
SMALL, LARGE = 64, 1 << 20
OVER_TCP = "an epoll echo over TCP"
ROUND_TRIP = r"round trip: (\S+) ns"


@afresh
def _echoes(lab: Lab) -> Iterator[Sample]:
    tenants = {load.TENANT: load.Tenant(SMALL, IN_FLIGHT)}
    echoes: dict[str, load.Echo] = {
        "ours": load.through_engines(lab.target, "engines", tenants),
        OVER_TCP: load.over_tcp(lab.target, "tcp"),
    }
    for point in lab.sweep(series=echoes):
        series = point["series"]
        report = echoes[series].run(
            load.Workload.steady(SMALL, IN_FLIGHT, lab.parameters["seconds"])
        )
        if report.errors:
            raise OffpathError(f"{report.errors} requests to {series} failed: {report.first_error}")
        yield point | report.as_sample()


def engines(lab: Lab) -> Iterator[Result]:
    yield beside(Samples(_echoes(lab)), OVER_TCP, "engines", at_least=10)


def _our_round_trip(lab: Lab, size: int) -> float:
    functions = {
        role: {"command": ["offpath-bench", role, str(size)], "wait": "poll"}
        for role in ("ping", "pong")
    }
    tenants = {"bench": {"buffers": 16, "buffer_size": LARGE}}
    lab.target.deploy("pair", {"tenants": tenants, "functions": functions})
    nanoseconds = float(lab.target.await_output("pair", ROUND_TRIP))
    lab.target.stop("pair")
    return nanoseconds


def _iceoryx2_round_trip(lab: Lab) -> float:
    name = f"offpath-bench-{os.getpid()}-{time.monotonic_ns()}"
    for role in ("pong", "ping"):
        lab.target.start(role, ["offpath-bench-iceoryx2", role, str(SMALL), name])
    nanoseconds = float(lab.target.await_output("ping", ROUND_TRIP))
    for role in ("pong", "ping"):
        lab.target.await_output(role, "(done)")
    return nanoseconds


def roundtrip(lab: Lab) -> Iterator[Result]:
    takers: dict[str, Callable[[], float]] = {
        "small": lambda: _our_round_trip(lab, SMALL),
        "large": lambda: _our_round_trip(lab, LARGE),
        "iceoryx2": lambda: _iceoryx2_round_trip(lab),
    }
    samples = Samples({**it, "ns": takers[it["series"]]()} for it in lab.sweep(series=takers))
    mean = {series: samples.where(series=series).mean("ns").value for series in takers}
    yield Result(
        name="roundtrip",
        comparison="speed at 64 B against iceoryx2",
        unit=" ns",
        ours=mean["small"],
        peer=mean["iceoryx2"],
        result=samples.ratio("ns", "iceoryx2", "small"),
        at_least=1.5,
    )
    yield Result(
        name="roundtrip",
        comparison="time at 1 MiB against 64 B",
        unit=" ns",
        ours=mean["large"],
        peer=mean["small"],
        result=samples.ratio("ns", "large", "small"),
        at_most=1.2,
    )
