"""What each paper's mechanism adds to the combined app, one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from offpath import apps, installation
from offpath.lab import Experiment, Lab, lambdas, open_loop, servers, sockets
from offpath.results import claims
from offpath.results.claims import Check
from offpath.results.samples import Sample, Samples

METHOD = """\
examples/together is deployed with one mechanism and without it, and is sent the request that the \
mechanism serves, at a low rate. NADINO: an order, whose chain has kernel TCP between nodes and \
the engine between functions without it. λ-NIC: the menu, which the app's Python function answers \
without it. Swift: a summary after the function has scaled to zero, with a fork start or a cold \
one. OSMOSIS: the menu, while 64 clients of the other tenant keep a lambda of theirs busy, under \
WLBVT or first come, first served. HeteroPod: the notice, through HAProxy to nginx, with \
hetero-socket between those two or kernel TCP. All of it shares this machine's cores."""
#: Longer than a replica is kept warm and takes to stop.
START_GAP_S = 0.6


def _nadino(lab: Lab, app: apps.Manifest, is_on: bool) -> open_loop.Report:
    without = {"network.fabric": "tcp", "network.local_calls": "engine"}
    return _offer(lab, apps.changed(app, {} if is_on else without), "/order?tea=2")


def _lambda_nic(lab: Lab, app: apps.Manifest, is_on: bool) -> open_loop.Report:
    routes = app["routes"] if is_on else [{"path": "/order", "function": "order"}]
    return _offer(lab, {**app, "routes": routes}, "/order")


def _swift(lab: Lab, app: apps.Manifest, is_on: bool) -> open_loop.Report:
    start = {"start": "fork" if is_on else "cold", "scale.keep_warm": "100ms"}
    app = apps.changed(app, {f"functions.summary.{key}": it for key, it in start.items()})
    due = [START_GAP_S * (it + 1) for it in range(lab.parameters["starts"])]
    service = lab.target.deploy("app", app)
    return open_loop.load(lab.target, service, "/summary", method="POST", body="3 4 8", trace=due)


def _osmosis(lab: Lab, app: apps.Manifest, is_on: bool) -> open_loop.Report:
    busy = {"tenant": "office", "node": "front", "lambda": str(Path(__file__).with_name("busy.c"))}
    app = apps.changed(app, {"lambdas.scheduler": "wlbvt" if is_on else "fcfs"})
    app["functions"]["busy"] = busy | {"cycles": 1_000_000}
    app["routes"].append({"path": "/busy", "function": "busy"})
    return _offer(lab, app, "/order", noise="/busy")


def _heteropod(lab: Lab, app: apps.Manifest, is_on: bool) -> open_loop.Report:
    target = lab.target
    path = sockets.Broker(target, "broker") if is_on else sockets.Kernel()
    origin, sidecar = target.reserve_address(), target.reserve_address()
    nginx = servers.nginx_command(target, "origin", servers.origin_config("origin", origin))
    target.start("origin", [*path.prefix, *nginx], origin)
    haproxy = servers.haproxy_command(target, "sidecar", {sidecar: origin})
    target.start("sidecar", [*path.prefix, *haproxy], sidecar)
    app = apps.changed(app, {"functions.notice.env.NOTICES": sidecar})
    with path.carrying():
        return _offer(lab, app, "/notice")


def _offer(lab: Lab, app: apps.Manifest, path: str, noise: str = "") -> open_loop.Report:
    service, given = lab.target.deploy("app", app), lab.parameters
    if noise:
        lab.target.start("noise", ["wrk", "-t1", "-c64", "-d1h", service.url + noise])
    return open_loop.load(lab.target, service, path, given["rate"], given["seconds"], warm_up=0.5)


MECHANISMS: dict[str, Callable[[Lab, apps.Manifest, bool], open_loop.Report]] = {
    "NADINO": _nadino,
    "λ-NIC": _lambda_nic,
    "Swift": _swift,
    "OSMOSIS": _osmosis,
    "HeteroPod": _heteropod,
}


def measure(lab: Lab) -> Iterator[Sample]:
    app = apps.check(installation.example("together"))
    for turn, point in enumerate(lab.sweep(mechanism=MECHANISMS, series=["with", "without"])):
        with lab.target.afresh(lab.target.logs / f"turn-{turn}") as target:
            own = replace(lab, target=target)
            report = MECHANISMS[point["mechanism"]](own, app, point["series"] == "with")
        yield point | report.as_sample()


def judge(samples: Samples) -> Iterator[Check]:
    for name in MECHANISMS:
        slower = samples.where(mechanism=name).ratio("p50_ms", "without", "with")
        yield claims.check(f"The median without {name}'s mechanism, against that with it", slower)


EXPERIMENT = Experiment(
    id="offpath/mechanisms",
    title="What each mechanism adds to the combined app",
    method=METHOD,
    needs=[lambdas.RUNTIME, sockets.PROGRAM, "offpath-load", "haproxy", "nginx", "wrk", "python3"],
    targets=["local"],
    stays_here=True,
    parameters={"rate": 200, "seconds": 1.0, "starts": 5},
    quick={"seconds": 0.3, "starts": 2},
    axes={"mechanism": "Mechanism"},
    measures={"p50_ms": "Median (ms)", "p99_ms": "99th percentile (ms)"},
    measure=measure,
    judge=judge,
)
