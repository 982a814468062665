"""`offpath bench`: our paths beside their peers, as ratios from interleaved samples of one run."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from offpath import apps, installation
from offpath.errors import OffpathError, UsageError
from offpath.lab import Lab, load, servers, sockets, testpmd, wrk
from offpath.lab import lambdas as lambda_lab
from offpath.lab import overload as open_loop
from offpath.lab import starts as start_lab
from offpath.lab.progress import progress
from offpath.results import estimates
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Samples
from offpath.targets import Local, Service

CLIENTS = 60
IN_FLIGHT = 64
CHAIN = 5
SMALL, LARGE = 64, 1 << 20
SMALLEST_PAGE = 4096
PARAMETERS = {"repeats": 15, "seconds": 1.0}
QUICK = {"repeats": 2, "seconds": 0.2}
CAPACITY, OFFERED = 2_000, 20_000
SOCKET_SMALL, SOCKET_LARGE, CONNECTIONS = 16, 1 << 16, 1000
SOCKPERF_REPEATS = 6
MANY_LAMBDAS, LAMBDAS_IN_FLIGHT, LAMBDA_CYCLES, LAMBDA_REPEATS = 1000, 256, 100_000, 8
ROUND_TRIP = r"round trip: (\S+) ns"


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    comparison: str
    unit: str
    ours: float
    peer: float | None
    #: A ratio, or with no peer the measure itself.
    result: Estimate
    at_least: float | None = None
    at_most: float | None = None

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.result.value <= (self.at_most or float("inf"))

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "met": self.met}

    def as_row(self) -> list[str | None]:
        unit = self.unit if self.peer is None else "×"
        bounds = [("≥", self.at_least), ("≤", self.at_most)]
        return [
            self.name,
            self.comparison,
            *(None if it is None else significant(it) + self.unit for it in (self.ours, self.peer)),
            self.result.describe(unit),
            ", ".join(f"{sign} {bound:g}{unit}" for sign, bound in bounds if bound),
            "yes" if self.met else "no",
        ]


def _throughput(lab: Lab, path: str, services: Mapping[str, Service]) -> Samples:
    """The warm-up shows that no service redirects, so wrk then runs as it does with no script."""

    def sample(series: str, is_warm_up: bool = False) -> dict[str, float]:
        seconds = lab.parameters["seconds"]
        taken = wrk.load(lab.target, services[series], path, CLIENTS, seconds, {}, is_warm_up)
        if taken["errors"]:
            raise OffpathError(f"{taken['errors']} requests to {series} failed")
        return taken

    for series in services:
        sample(series, is_warm_up=True)
    return Samples({**point, **sample(point["series"])} for point in lab.sweep(series=services))


def _beside(samples: Samples, peer: str, name: str, at_least: float) -> Result:
    return Result(
        name=name,
        comparison=f"throughput against {peer}",
        unit="/s",
        ours=samples.where(series="ours").mean("rps").value,
        peer=samples.where(series=peer).mean("rps").value,
        result=samples.ratio("rps", "ours", peer),
        at_least=at_least,
    )


def _alone(name: str, comparison: str, unit: str, values: Sequence[float], **goal: float) -> Result:
    mean = estimates.mean(values)
    return Result(
        name=name, comparison=comparison, unit=unit, ours=mean.value, peer=None, result=mean, **goal
    )


def _deploy(lab: Lab, example: str) -> Service:
    return lab.target.deploy(example, apps.check(installation.example(example)))


def boutique(lab: Lab) -> Iterator[Result]:
    ours = _deploy(lab, "boutique")
    if len(lab.target.fetch(f"{ours.url}/").body) < SMALLEST_PAGE:
        raise OffpathError(
            f"the home page is under the {SMALLEST_PAGE} bytes that the goals assume"
        )
    chain = origin = servers.nginx_origin(lab.target, "origin")
    for hop in range(CHAIN):
        chain = servers.behind_nginx(lab.target, f"hop{hop}", chain)
    peers = {"five nginx proxies": chain, "nginx return 200": origin}
    samples = _throughput(lab, "/", {"ours": ours, **peers})
    yield _beside(samples, "five nginx proxies", "boutique", at_least=4)
    yield _beside(samples, "nginx return 200", "boutique", at_least=0.4)


def echo(lab: Lab) -> Iterator[Result]:
    origin = servers.nginx_origin(lab.target, "origin")
    peers = {
        "one nginx proxy": servers.behind_nginx(lab.target, "nginx", origin),
        "one HAProxy": servers.behind_haproxy(lab.target, "haproxy", origin),
    }
    samples = _throughput(lab, "/echo?ok", {"ours": _deploy(lab, "echo"), **peers})
    for peer in peers:
        yield _beside(samples, peer, "echo", at_least=1.5)


def engines(lab: Lab) -> Iterator[Result]:
    peer = "an epoll echo over TCP"
    tenants = {load.TENANT: load.Tenant(SMALL, IN_FLIGHT)}
    echoes: dict[str, load.Echo] = {
        "ours": load.through_engines(lab.target, "engines", tenants),
        peer: load.over_tcp(lab.target, "tcp"),
    }

    def sample(series: str) -> dict[str, float]:
        report = echoes[series].run(load.Order.steady(SMALL, IN_FLIGHT, lab.parameters["seconds"]))
        if report.errors:
            raise OffpathError(f"{report.errors} requests to {series} failed: {report.first_error}")
        return report.as_sample()

    samples = Samples({**point, **sample(point["series"])} for point in lab.sweep(series=echoes))
    yield _beside(samples, peer, "engines", at_least=10)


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


def _cpu_percent(lab: Lab, pids: Sequence[int]) -> float:
    used, began = lab.target.cpu_seconds(pids), time.monotonic()
    time.sleep(lab.parameters["seconds"])
    return 100 * (lab.target.cpu_seconds(pids) - used) / (time.monotonic() - began)


def idle(lab: Lab) -> Iterator[Result]:
    """Starts the moment that load ends, so that timers and buffers still winding down count."""
    shop = _deploy(lab, "boutique")
    pids = [pid for pids in shop.pids.values() for pid in pids]
    percents = []
    for _ in lab.sweep(series=["idle"]):
        wrk.load(lab.target, shop, "/", CLIENTS, wrk.STOP_CHECK_S)
        percents.append(_cpu_percent(lab, pids))
    comparison = f"share of one core for Boutique's {len(pids)} processes"
    yield _alone("idle", comparison, "%", percents, at_most=2)


def overload(lab: Lab) -> Iterator[Result]:
    """The shorter deadline is less than the time that a full pool of requests takes to serve."""
    seconds = lab.parameters["seconds"]
    services = {
        it: lab.target.deploy(it, open_loop.app(CAPACITY, computes=True, deadline=it))
        for it in ("5s", "100ms")
    }
    reports: dict[str, list[open_loop.Report]] = {deadline: [] for deadline in services}
    memory = []
    for point in lab.sweep(series=services):
        service = services[point["series"]]
        report = open_loop.offer(lab.target, service, OFFERED, seconds, warm_up=seconds)
        reports[point["series"]].append(report)
        if point["series"] == "5s":
            memory.append(open_loop.private_kib(service.pids["gateway"]))
    both = [report for own in reports.values() for report in own]
    offered = [it.offered / it.seconds for it in both]
    comparison = f"offered, open-loop, to a function that can serve {CAPACITY:,}/s"
    yield _alone("overload", comparison, "/s", offered, at_least=0.99 * OFFERED)
    for deadline, own in reports.items():
        served = [it.rate(200) for it in own]
        yield _alone("overload", f"served within {deadline}", "/s", served, at_least=0.9 * CAPACITY)
    shed = [100 * it.shed for it in both]
    yield _alone("overload", "of the rest, shed with 503", "%", shed, at_least=99)
    growth = [100 * it / memory[0] for it in memory]
    comparison = "gateway's private memory, of that after the first sample"
    yield _alone("overload", comparison, "%", growth, at_most=105)


def sockperf(lab: Lab) -> Iterator[Result]:
    """Few and long samples: each starts slowly, and first touches a reserved buffer's pages."""
    target, seconds = lab.target, 2 * lab.parameters["seconds"]
    lab = replace(lab, parameters={"repeats": min(lab.parameters["repeats"], SOCKPERF_REPEATS)})
    paths = {
        "kernel": sockets.Kernel(),
        "ours": sockets.Broker(target, "ours"),
        "reserved": sockets.Broker.reserving(target, "reserved", "16MiB"),
    }
    peers = {name: sockets.Sockperf(target, name, path) for name, path in paths.items()}
    rows = []
    for point in lab.sweep(series=peers):
        peer, is_timed = peers[point["series"]], point["series"] != "reserved"
        trip = peer.round_trip_us(SOCKET_SMALL, seconds) if is_timed else None
        rows.append({**point, "us": trip, "gbps": peer.gbps(SOCKET_LARGE, seconds)})
    samples = Samples(rows)
    for comparison, column, other, goal in [
        ("speed of a 16 B round trip against kernel loopback", "us", "kernel", 20),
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
            percents.append(_cpu_percent(lab, pids))
            status = broker.status()
        lab.target.stop(name)
        if status["connections"] < CONNECTIONS:
            raise OffpathError(f"only {status['connections']} connections are on the fast path")
        held.append(status["memory"] / sockets.MIB)
    comparison = f"shared memory of {CONNECTIONS:,} that have each moved 1 MiB both ways"
    yield _alone("connections", comparison, " MiB", held, at_most=256)
    yield _alone("connections", "share of one core while they idle", "%", percents, at_most=0.1)


def lambdas(lab: Lab) -> Iterator[Result]:
    """Whatever polls is started for its turn alone. A wrong or lost reply fails the run."""
    target, seconds = lab.target, lab.parameters["seconds"]
    lab = replace(lab, parameters={"repeats": min(lab.parameters["repeats"], LAMBDA_REPEATS)})
    functions = list(lambda_lab.web(target, MANY_LAMBDAS, cycles=LAMBDA_CYCLES).items())
    origin, port = servers.nginx_origin(target, "origin"), lambda_lab.memif(target, "runtime")
    frame = lambda_lab.HEADERS + len(lambda_lab.web_calls()[0].request)

    def ours(count: int) -> float:
        calls = lambda_lab.write_calls(target, "calls", lambda_lab.web_calls(count))
        options = {"in_flight": LAMBDAS_IN_FLIGHT, "seconds": seconds, "warm_up": seconds / 4}
        with lambda_lab.runtime(target, "runtime", dict(functions[:count]), port) as server:
            return server.load(target, calls, flood=True, **options).rps

    forwarding, nginx = "testpmd forwarding over memif", "nginx return 200"
    takers: dict[str, Callable[[], float]] = {
        "ours": lambda: ours(1),
        "many": lambda: ours(MANY_LAMBDAS),
        forwarding: lambda: testpmd.forwarding_rate(target, frame, LAMBDAS_IN_FLIGHT, seconds),
        nginx: lambda: wrk.load(target, origin, "/", CLIENTS, seconds, {}, False)["rps"],
    }
    samples = Samples({**it, "rps": takers[it["series"]]()} for it in lab.sweep(series=takers))
    yield _beside(samples, forwarding, "lambdas", at_least=0.3)
    yield _beside(samples, nginx, "lambdas", at_least=10)
    yield Result(
        name="lambdas",
        comparison=f"throughput of {MANY_LAMBDAS:,} distinct lambdas against one",
        unit="/s",
        ours=samples.where(series="many").mean("rps").value,
        peer=samples.where(series="ours").mean("rps").value,
        result=samples.ratio("rps", "many", "ours"),
        at_least=0.334,
    )


def starts(lab: Lab) -> Iterator[Result]:
    """Each sample is a single start, so there are more of them."""
    samples = start_lab.measure(lab.target, ["cold", "warm", "fork"], 2 * lab.parameters["repeats"])

    def against(peer: str, comparison: str, column: str, at_most: float) -> Result:
        return Result(
            name="starts",
            comparison=comparison,
            unit=" ms",
            ours=samples.where(series="fork").mean(column).value / 1e6,
            peer=samples.where(series=peer).mean(column).value / 1e6,
            result=samples.ratio(column, "fork", peer),
            at_most=at_most,
        )

    yield against(start_lab.BARE, "time of a fork start against a bare fork", "ready", 1.5)
    for mode in ("warm", "cold"):
        yield against(mode, f"time to the first request, fork against {mode}", "request", 0.1)


BENCHMARKS = {
    it.__name__: it
    for it in (
        boutique,
        echo,
        engines,
        roundtrip,
        idle,
        overload,
        sockperf,
        connections,
        lambdas,
        starts,
    )
}


def needs(names: Sequence[str]) -> list[str]:
    """Outside programs."""
    own = {"sockperf": "sockperf", "lambdas": "dpdk-testpmd", "starts": "runc"}
    chosen = [name.lower() for name in names or BENCHMARKS]
    return ["wrk", "nginx", "haproxy", *(own[name] for name in chosen if name in own)]


def run(names: Sequence[str], quick: bool) -> list[Result]:
    if unknown := [name for name in names if name.lower() not in BENCHMARKS]:
        raise UsageError(f"there is no benchmark {unknown[0]!r}; there are {', '.join(BENCHMARKS)}")
    results: list[Result] = []
    for name in dict.fromkeys(map(str.lower, names or BENCHMARKS)):
        with (
            tempfile.TemporaryDirectory() as logs,
            Local(Path(logs)) as target,
            progress(name) as tell,
        ):
            results += BENCHMARKS[name](Lab(target, QUICK if quick else PARAMETERS, 1, tell))
    return results
