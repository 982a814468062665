"""Services behind a tunnel and a waypoint, by placement: the set-up that Figures 7 and 8 share."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from offpath.base.errors import OffpathError
from offpath.lab import Lab, namespaces, servers, sockets
from offpath.lab.namespaces import Namespace
from offpath.targets import Unsupported

from . import split, workloads
from .split import LOCALHOST

NEEDS = [*split.NEEDS, "curl", "haproxy", "python3"]
#: Where each series has its tunnel, its waypoint and its services.
PLACEMENTS = {
    "host": ("host", "host", "host"),
    "dpu": ("dpu", "dpu", "dpu"),
    "waypoint": ("host-half", "dpu-half", "host-half"),
    "both": ("dpu-half", "dpu-half", "host-half"),
}
FUNCTIONS = "functions"
FIRST_PORT = 8000
IN_SOFTWARE = f"The DPU is {split.STAND_IN}, so this is only the cost in software."

METHOD = """\
The client reaches a service through a tunnel, which is HAProxy passing TCP, and then a waypoint, \
which is an HTTP proxy: Envoy where it is installed, and otherwise HAProxy. The tunnel does not \
encrypt. The client, the host and the DPU are network namespaces with veths between them. They \
share this machine's cores, and nothing slows any of them. All is set up anew for each repeat.

A split pod is two more namespaces, which hetero-netns joins over the link between host and DPU. \
Its programs all talk to localhost, and it has its address on the host. They are configured with \
one another's ports, so nothing is intercepted. Whole pods do not pass through hetero-netns."""


@dataclass(frozen=True)
class Pod:
    #: The namespaces of its tunnel, its waypoint and its services.
    spaces: Sequence[Namespace]
    address: str
    path: sockets.Kernel
    #: By service, the ports of those three.
    ports: Mapping[str, Sequence[int]]

    def url(self, service: str) -> str:
        return f"http://{self.address}:{self.ports[service][0]}"


class Mesh:
    def __init__(self, lab: Lab) -> None:
        target = self._target = lab.target
        if not namespaces.is_root(target):
            raise Unsupported(split.NO_ROOT)
        self.client, machine = Namespace(target, "client"), split.Machine(target)
        self._split = split.Pod(target)
        halves = {f"{side}-half": it for side, it in self._split.halves.items()}
        self._spaces = machine.sides | halves
        self._addresses = {
            name: self.client.link(self._spaces[name], subnet)[1]
            for subnet, name in enumerate(["host", "dpu", "host-half"], start=1)
        }
        self._addresses["dpu-half"] = self._addresses["host-half"]
        self._split.join(machine)
        self._functions = workloads.command(target, "service.py")
        self.ports = itertools.count(FIRST_PORT)
        self._has_envoy = target.has("envoy")
        if not self._has_envoy:
            lab.missing["Envoy as the waypoint"] = "it is not on PATH, so HAProxy is."

    def deploy(
        self, name: str, placement: str, path: sockets.Kernel, graph: Sequence[str] = ()
    ) -> Pod:
        """The functions, and any `graph` of Boutique's services, whose calls take both proxies."""
        spaces = [self._spaces[it] for it in PLACEMENTS[placement]]
        ports = {it: [next(self.ports) for _ in spaces] for it in [FUNCTIONS, *graph]}
        at = {it: [f"{LOCALHOST}:{port}" for port in own] for it, own in ports.items()}

        def start(layer: int, role: str, command: Sequence[str], services: Sequence[str]) -> None:
            listened = [ports[it][layer] for it in services]
            spaces[layer].start(f"{name}-{role}", [*path.prefix, *command], listened)

        start(2, FUNCTIONS, [*self._functions, str(ports[FUNCTIONS][2])], [FUNCTIONS])
        for service in graph:
            peers = [f"{it}={at[it][2 if it == service else 0]}" for it in graph]
            start(2, service, ["offpath-boutique-http", service, *peers], [service])
        routes = {own[1]: own[2] for own in at.values()}
        proxy = servers.envoy_command if self._has_envoy else servers.haproxy_command
        start(1, "waypoint", proxy(self._target, f"{name}-waypoint", routes), list(ports))
        routes = {f"0.0.0.0:{ports[it][0]}": own[1] for it, own in at.items()}
        tunnel = servers.haproxy_command(self._target, f"{name}-tunnel", routes, "tcp")
        start(0, "tunnel", tunnel, list(ports))
        return Pod(spaces, self._addresses[PLACEMENTS[placement][0]], path, ports)

    def settle(self) -> None:
        for space in self._spaces.values():
            space.settle()
        self._split.settle()

    def check(self, pods: Mapping[str, Pod], service: str, route: str) -> None:
        """All must answer, and functions alike. Boutique's pages differ from visit to visit."""
        answers = {self.client.fetch(it.url(service) + route) for it in pods.values()}
        if service == FUNCTIONS and len(answers) != 1:
            raise OffpathError(f"the placements give different answers to {route}")
