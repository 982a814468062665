"""Apps behind the gateway: at full load, idle and overloaded."""

from collections.abc import Iterator, Mapping

from offpath import apps, installation
from offpath.bench.result import CLIENTS, Result, alone, beside, cpu_percent
from offpath.errors import OffpathError
from offpath.lab import Lab, servers, wrk
from offpath.lab import overload as overloading
from offpath.lab.open_loop import Report
from offpath.results.samples import Samples
from offpath.targets import Service

CHAIN = 5
SMALLEST_PAGE = 4096
CAPACITY, OFFERED = 2_000, 20_000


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
    yield beside(samples, "five nginx proxies", "boutique", at_least=4)
    yield beside(samples, "nginx return 200", "boutique", at_least=0.4)


def echo(lab: Lab) -> Iterator[Result]:
    origin = servers.nginx_origin(lab.target, "origin")
    peers = {
        "one nginx proxy": servers.behind_nginx(lab.target, "nginx", origin),
        "one HAProxy": servers.behind_haproxy(lab.target, "haproxy", origin),
    }
    services = {"ours": _deploy(lab, "echo"), **peers, "nginx return 200": origin}
    samples = _throughput(lab, "/echo?ok", services)
    for peer in peers:
        yield beside(samples, peer, "echo", at_least=1.5)
    yield beside(samples, "nginx return 200", "echo", at_least=0.9)


def idle(lab: Lab) -> Iterator[Result]:
    """Starts the moment that load ends, so that timers and buffers still winding down count."""
    shop = _deploy(lab, "boutique")
    pids = [pid for pids in shop.pids.values() for pid in pids]
    percents = []
    for _ in lab.sweep(series=["idle"]):
        wrk.load(lab.target, shop, "/", CLIENTS, wrk.STOP_CHECK_S)
        percents.append(cpu_percent(lab, pids))
    comparison = f"share of one core for Boutique's {len(pids)} processes"
    yield alone("idle", comparison, "%", percents, at_most=2)


def overload(lab: Lab) -> Iterator[Result]:
    """The shorter deadline is less than the time that a full pool of requests takes to serve."""
    seconds = lab.parameters["seconds"]
    services = {
        it: lab.target.deploy(it, overloading.app(CAPACITY, computes=True, deadline=it))
        for it in ("5s", "100ms")
    }
    reports: dict[str, list[Report]] = {deadline: [] for deadline in services}
    memory = []
    for point in lab.sweep(series=services):
        service = services[point["series"]]
        report = overloading.offer(lab.target, service, OFFERED, seconds, warm_up=seconds)
        reports[point["series"]].append(report)
        if point["series"] == "5s":
            memory.append(overloading.private_kib(service.pids["gateway"]))
    both = [report for own in reports.values() for report in own]
    offered = [it.sent / it.seconds for it in both]
    comparison = f"offered, open-loop, to a function that can serve {CAPACITY:,}/s"
    yield alone("overload", comparison, "/s", offered, at_least=0.99 * OFFERED)
    for deadline, own in reports.items():
        served = [it.rate(200) for it in own]
        yield alone("overload", f"served within {deadline}", "/s", served, at_least=0.9 * CAPACITY)
    shed = [100 * it.shed for it in both]
    yield alone("overload", "of the rest, shed with 503", "%", shed, at_least=99)
    growth = [100 * it / memory[0] for it in memory]
    comparison = "gateway's private memory, of that after the first sample"
    yield alone("overload", comparison, "%", growth, at_most=105)
