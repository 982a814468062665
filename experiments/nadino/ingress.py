"""An echo behind each cluster ingress of §4.1.3: the set-up that Figures 13 and 14 share."""

from collections.abc import Mapping
from typing import Any

from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.lab import Lab, fstack, servers, wrk
from offpath.targets import Service, Target

SERIES = {
    "gateway": "Offpath gateway",
    "k-ingress": "K-Ingress",
    "gateway-f": "Offpath gateway on F-Stack",
    "f-ingress": "F-Ingress",
}
NEEDS = ["wrk", "nginx"]
TEXT = "0123456789abcdef" * 4
PATH = f"/echo?{TEXT}"


def _echo(workers: Mapping[str, Any]) -> apps.Manifest:
    app = apps.check(installation.example("echo"))
    app["gateway"]["workers"] = dict(workers)
    return app


def gateway(target: Target, workers: Mapping[str, Any] = {}) -> Service:
    """On the kernel's sockets. `workers` is the manifest's `[gateway.workers]`."""
    return target.deploy("gateway", _echo(workers))


def _server(target: Target, name: str, on_all_addresses: bool = False) -> Service:
    """The paper's HTTP server function. One nginx process is the fastest that there is here."""
    origin = servers.nginx_origin(target, name, "$args", on_all_addresses)
    return Service(origin.url, {"function": origin.pids["proxy"]})


def k_ingress(target: Target, workers: int = 1) -> Service:
    return servers.behind_nginx(target, "k-ingress", _server(target, "k-server"), workers)


def on_fstack(lab: Lab, rig: fstack.Rig) -> dict[str, Service]:
    """The two series on F-Stack, one worker each. If they cannot run, the report says why."""
    if rig.obstacle:
        lab.missing[f"{SERIES['f-ingress']}, {SERIES['gateway-f']}"] = f"{rig.obstacle}."
        return {}
    server = _server(lab.target, "f-server", on_all_addresses=True)
    return {
        "gateway-f": rig.gateway("gateway-f", _echo({})),
        "f-ingress": rig.behind_nginx("f-ingress", server),
    }


def check(lab: Lab, series: str, service: Service) -> None:
    reply = lab.target.fetch(service.url + PATH)
    if (reply.status, reply.body) != (200, TEXT.encode()):
        raise OffpathError(f"{series} gave a wrong echo, with status {reply.status}")


def warm_up(lab: Lab, series: str, service: Service, clients: int) -> None:
    check(lab, series, service)
    wrk.load(lab.target, service, PATH, clients, lab.parameters["warm_up"], may_redirect=False)
