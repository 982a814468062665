"""An echo behind each cluster ingress of §4.1.3: the set-up that Figures 13 and 14 share."""

from collections.abc import Mapping
from typing import Any

from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.lab import Lab, fstack, servers, wrk
from offpath.targets import Service

SERIES = {
    "gateway": "Offpath gateway",
    "k-ingress": "K-Ingress-style",
    "nginx-only": "nginx in front of nginx",
    "gateway-f": "Offpath gateway on F-Stack",
    "f-ingress": "F-Ingress-style",
}
NEEDS = ["wrk", "nginx"]
TEXT = "0123456789abcdef" * 4
PATH = f"/echo?{TEXT}"


def ends_http_on_worker(rig: fstack.Rig, name: str, app: apps.Manifest) -> Service:
    """The app as a proxy needs it (Figure 4, left): its gateway is on its first worker."""
    return rig.deploy_behind(name, {**app, "gateway": {**app["gateway"], "node": app["nodes"][0]}})


def deploy(lab: Lab, rig: fstack.Rig, workers: Mapping[str, Any] = {}) -> dict[str, Service]:
    """One echo function behind each ingress. `workers` is the manifest's `[gateway.workers]`.

    Those on F-Stack have one worker each. If they cannot run, the report says why.
    """
    target, app = lab.target, apps.check(installation.example("echo"))
    scaled = {**app, "gateway": {**app["gateway"], "workers": dict(workers)}}
    server = ends_http_on_worker(rig, "server", scaled)
    services = {
        "gateway": target.deploy_on_hosts("gateway", scaled),
        "k-ingress": servers.behind_nginx(target, "k-ingress", server, workers.get("max", 1)),
    }
    if rig.obstacle:
        lab.missing[f"{SERIES['f-ingress']}, {SERIES['gateway-f']}"] = f"{rig.obstacle}."
    else:
        services["gateway-f"] = rig.gateway("gateway-f", app)
        services["f-ingress"] = rig.behind_nginx("f-ingress", server)
    return services


def check(lab: Lab, series: str, service: Service) -> None:
    reply = lab.target.fetch(service.url + PATH)
    if (reply.status, reply.body) != (200, TEXT.encode()):
        raise OffpathError(f"{series} gave a wrong echo, with status {reply.status}")


def warm_up(lab: Lab, series: str, service: Service, clients: int) -> None:
    check(lab, series, service)
    wrk.load(lab.target, service, PATH, clients, lab.parameters["warm_up"], may_redirect=False)
