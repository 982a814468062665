"""Apps behind the gateway: at full load, idle and overloaded."""

import time
from collections.abc import Callable, Iterator, Mapping

from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.bench.result import CLIENTS, Result, alone, beside, cpu_percent
from offpath.lab import Lab, afresh, servers, wrk
from offpath.lab import overload as overloading
from offpath.results.samples import Sample, Samples
from offpath.targets import Service

CHAIN = 5
SAME_SIZE = "nginx returning as many bytes"
CAPACITY, OFFERED = 2_000, 20_000
DEADLINES = ["5s", "100ms"]


def throughput(
    lab: Lab,
    path: str,
    deploy: Callable[[Lab], Mapping[str, Service]],
    clients: int = CLIENTS,
    rest: float = 0,
) -> Samples:
    """The warm-up shows that no service redirects, so wrk then runs as it does with no script.

    `rest` is the time in which a service works off what the last sample left open.
    """

    @afresh
    def measure(lab: Lab) -> Iterator[Sample]:
        services = deploy(lab)

        def sample(series: str, is_warm_up: bool = False) -> dict[str, float]:
            seconds = lab.parameters["seconds"] / (4 if is_warm_up else 1)
            time.sleep(rest)
            taken = wrk.load(lab.target, services[series], path, clients, seconds, {}, is_warm_up)
            if taken["errors"]:
                raise OffpathError(f"{taken['errors']} requests to {series} failed")
            return taken

        for series in services:
            sample(series, is_warm_up=True)
        return ({**point, **sample(point["series"])} for point in lab.sweep(series=services))

    return Samples(measure(lab))


def _deploy(lab: Lab, example: str) -> Service:
    return lab.target.deploy(example, apps.check(installation.example(example)))


def _shop_and_nginx(lab: Lab) -> dict[str, Service]:
    ours = _deploy(lab, "boutique")
    size = len(lab.target.fetch(f"{ours.url}/").body)
    return {"ours": ours, SAME_SIZE: servers.nginx_page(lab.target, "page", size)}


def _shop_and_peers(lab: Lab) -> dict[str, Service]:
    services = _shop_and_nginx(lab)
    chain = services[SAME_SIZE]
    for hop in range(CHAIN):
        chain = servers.behind_nginx(lab.target, f"hop{hop}", chain)
    return services | {"five nginx proxies": chain}


def boutique(lab: Lab) -> Iterator[Result]:
    samples = throughput(lab, "/", _shop_and_peers)
    yield beside(samples, "five nginx proxies", "boutique", at_least=4)
    yield beside(samples, SAME_SIZE, "boutique", at_least=0.5)
    samples = throughput(lab, "/", _shop_and_nginx, clients=1)
    yield beside(samples, SAME_SIZE, "boutique", at_least=0.25, how=", at one connection")


def _echo_and_peers(lab: Lab) -> dict[str, Service]:
    origin = servers.nginx_origin(lab.target, "origin")
    return {
        "ours": _deploy(lab, "echo"),
        "one nginx proxy": servers.behind_nginx(lab.target, "nginx", origin),
        "one HAProxy": servers.behind_haproxy(lab.target, "haproxy", origin),
        "nginx return 200": origin,
    }


def echo(lab: Lab) -> Iterator[Result]:
    samples = throughput(lab, "/echo?ok", _echo_and_peers)
    for peer in ("one nginx proxy", "one HAProxy"):
        yield beside(samples, peer, "echo", at_least=1.5)
    yield beside(samples, "nginx return 200", "echo", at_least=0.9)


def idle(lab: Lab) -> Iterator[Result]:
    """Starts the moment that load ends, so that timers and buffers still winding down count."""

    @afresh
    def measure(lab: Lab) -> Iterator[Sample]:
        shop = _deploy(lab, "boutique")
        pids = [pid for pids in shop.pids.values() for pid in pids]
        for point in lab.sweep(series=["idle"]):
            wrk.load(lab.target, shop, "/", CLIENTS, wrk.STOP_CHECK_S)
            yield point | {"cpu": cpu_percent(lab, pids), "processes": len(pids)}

    samples = Samples(measure(lab))
    comparison = f"share of one core for Boutique's {samples.distinct('processes')[0]} processes"
    yield alone("idle", comparison, "%", samples.by_repeat("cpu"), at_most=2)


@afresh
def _overloaded(lab: Lab) -> Iterator[Sample]:
    """The shorter deadline is less than the time that a full pool of requests takes to serve."""
    seconds = lab.parameters["seconds"]
    for point in lab.sweep(series=DEADLINES):
        deadline = point["series"]
        app = overloading.app(CAPACITY, computes=True, deadline=deadline)
        service = lab.target.deploy(deadline, app)
        overloading.offer(lab.target, service, OFFERED, seconds, warm_up=0)
        memory = overloading.private_kib(service.pids["gateway"])
        report = overloading.offer(lab.target, service, OFFERED, seconds, warm_up=seconds)
        yield point | {
            "offered": report.sent / report.seconds,
            "served": report.rate(200),
            "shed": 100 * report.shed,
            "growth": 100 * overloading.private_kib(service.pids["gateway"]) / memory,
        }
        lab.target.stop(deadline)


def overload(lab: Lab) -> Iterator[Result]:
    samples = Samples(_overloaded(lab))
    comparison = f"offered, open-loop, to a function that can serve {CAPACITY:,}/s"
    yield alone("overload", comparison, "/s", samples.by_repeat("offered"), at_least=0.99 * OFFERED)
    for deadline in DEADLINES:
        served = samples.where(series=deadline).by_repeat("served")
        yield alone("overload", f"served within {deadline}", "/s", served, at_least=0.9 * CAPACITY)
    yield alone(
        "overload", "of the rest, shed with 503", "%", samples.by_repeat("shed"), at_least=99
    )
    comparison = "gateway's private memory, of that after the first overload"
    yield alone(
        "overload",
        comparison,
        "%",
        samples.where(series=DEADLINES[0]).by_repeat("growth"),
        at_most=105,
    )
