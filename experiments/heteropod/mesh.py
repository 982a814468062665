"""Services behind a tunnel and a waypoint, by placement: the set-up that Figures 7 and 8 share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offpath.base.errors import OffpathError
from offpath.lab import Lab, namespaces, servers, sockets
from offpath.lab.namespaces import Namespace
from offpath.lab.worker import Worker
from offpath.targets import Unsupported

from . import split, workloads
from .split import LOCALHOST

NEEDS = [*split.NEEDS, "curl", "haproxy", "python3"]
#: Where each series has its tunnel, its waypoint and its services.
PLACEMENTS = {
    "host": ("host", "host", "host"),
    "dpu": ("dpu", "dpu", "dpu"),
    "waypoint": ("host", "dpu", "host"),
    "both": ("dpu", "dpu", "host"),
}
FUNCTIONS = "functions"
#: Those of services, which are intercepted. The waypoint's port for each is `OFFSET` above it.
PORTS, OFFSET = range(8000, 8100), 100
#: The tunnel's ports, as Istio numbers them, and the address at which services call one another.
INBOUND, OUTBOUND, SERVICES = 15006, 15001, "10.96.0.1"
_REDIRECT = f"""\
table ip mesh {{
  chain inbound {{
    type nat hook prerouting priority -110;
    iifname "link*" tcp dport {PORTS[0]}-{PORTS[-1]} redirect to :{INBOUND}
  }}
  chain outbound {{
    type nat hook output priority -110;
    ip daddr {SERVICES} meta l4proto tcp redirect to :{OUTBOUND}
  }}
}}"""
IN_SOFTWARE = "Where the DPU has the host's cores, this is only the cost in software."

METHOD = f"""\
The client calls a service's own port. Its connection is intercepted and given to a tunnel, which \
is HAProxy passing TCP. That passes it to a waypoint, which is an HTTP proxy: Envoy where it is \
installed, and otherwise HAProxy. Calls among services are intercepted too. The tunnel does not \
encrypt. All is set up anew for each repeat.

A whole pod is a network namespace. A split one is two, which hetero-netns joins over the link \
between host and DPU, and has its address on the host. hetero-netns intercepts for a tunnel on the \
DPU's half, and nftables for any other. With a DPU, the client is on the second worker and reaches \
each pod by VXLAN. {split.WHERE} Then veths join everything, and nothing slows either side."""


@dataclass(frozen=True)
class Pod:
    #: The namespaces of its tunnel, its waypoint and its services.
    spaces: Sequence[Namespace]
    address: str
    path: sockets.Kernel
    #: By service.
    ports: Mapping[str, int]

    def url(self, service: str) -> str:
        return f"http://{self.address}:{self.ports[service]}"


class Mesh:
    def __init__(self, lab: Lab) -> None:
        worker = self.worker = Worker(lab.target, has_caller=True)
        if not namespaces.is_root(worker.host):
            raise Unsupported(split.NO_ROOT)
        for it in {worker.host, worker.dpu, worker.caller}:
            worker.need(it, NEEDS)
        self.client, self.machine = Namespace(worker.caller, "client"), split.Machine(worker)
        self._daemons, self._subnets = split.Daemons(self.machine), itertools.count(1)
        self._unsettled: list[Namespace | split.Pod] = []
        self._functions = workloads.command(lab.target, "service.py")
        self._has_envoy = worker.host.has("envoy") and worker.dpu.has("envoy")
        if not self._has_envoy:
            lab.missing["Envoy as the waypoint"] = "it is not on both sides' PATH, so HAProxy is."

    def _network(self, name: str, sides: Sequence[str]) -> tuple[list[Namespace], str]:
        """A namespace for each of the sides, and the address at which the client calls."""
        pod = split.Pod(self._daemons, name) if len(set(sides)) > 1 else None
        spaces = pod.halves if pod else {sides[0]: Namespace(self.machine.targets[sides[0]], name)}
        home = spaces[sides[-1]]
        gateway, address = self.client.link(home, next(self._subnets))
        home.run(["ip", "route", "add", "default", "via", gateway])
        if sides[0] == sides[-1]:
            home.run(["nft", _REDIRECT])
        if pod:
            # No program has that user, as the proxies only ever call localhost.
            intercept = f"--intercept=inbound={INBOUND},outbound={OUTBOUND},uid=1337"
            pod.join(*[intercept] * (sides[0] == "dpu"))
        self._unsettled.append(pod or home)
        return [spaces[it] for it in sides], address

    def deploy(
        self, name: str, placement: str, path: sockets.Kernel, graph: Sequence[str] = ()
    ) -> Pod:
        """The functions, and any `graph` of Boutique's services, whose calls take both proxies."""
        spaces, address = self._network(name, PLACEMENTS[placement])
        ports, target = dict(zip([FUNCTIONS, *graph], PORTS, strict=False)), self.worker.target

        def start(layer: int, role: str, command: Sequence[str], listened: Sequence[int]) -> None:
            spaces[layer].start(f"{name}-{role}", [*path.prefix, *command], listened)

        own = [str(ports[FUNCTIONS]), spaces[2].target.own_folder]
        start(2, FUNCTIONS, [*self._functions, *own], [ports[FUNCTIONS]])
        for service in graph:
            peers = [f"{it}={LOCALHOST if it == service else SERVICES}:{ports[it]}" for it in graph]
            start(2, service, ["offpath-boutique-http", service, *peers], [ports[service]])
        routes = {f"{LOCALHOST}:{it + OFFSET}": f"{LOCALHOST}:{it}" for it in ports.values()}
        proxy = servers.envoy_command if self._has_envoy else servers.haproxy_command
        waypoint = proxy(target, f"{name}-waypoint", routes)
        start(1, "waypoint", waypoint, [it + OFFSET for it in ports.values()])
        # HAProxy adds that to the port that the connection was meant for.
        routes = {f"0.0.0.0:{it}": f"{LOCALHOST}:+{OFFSET}" for it in (INBOUND, OUTBOUND)}
        tunnel = servers.haproxy_command(target, f"{name}-tunnel", routes, "tcp")
        start(0, "tunnel", tunnel, [INBOUND, OUTBOUND])
        return Pod(spaces, address, path, ports)

    def settle(self) -> None:
        while self._unsettled:
            self._unsettled.pop().settle()

    def check(self, pods: Mapping[str, Pod], service: str, route: str) -> None:
        """All must answer, and functions alike. Boutique's pages differ from visit to visit."""
        answers = {self.client.fetch(it.url(service) + route) for it in pods.values()}
        if service == FUNCTIONS and len(answers) != 1:
            raise OffpathError(f"the placements give different answers to {route}")
