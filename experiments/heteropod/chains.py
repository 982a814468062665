"""Chains of functions on a host and a stand-in DPU: the set-up that Figures 9 and 10 share."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offpath.errors import OffpathError
from offpath.lab import Lab, namespaces, sockets
from offpath.lab.namespaces import Namespace

from . import workloads

SERIES = {
    "http": "HTTP",
    "molecule": "Molecule-style",
    "socket": "hetero-socket",
    "tcp": "Messages on kernel TCP",
    "http-socket": "HTTP on hetero-socket",
}
#: How each series' functions call one another, and which processes they are.
SET_UPS = {
    "http": ("http", "kernel"),
    "molecule": ("ipc", "kernel"),
    "socket": ("tcp", "socket"),
    "tcp": ("tcp", "kernel"),
    "http-socket": ("http", "socket"),
}
LATENCY = ("latency_us", "Latency (µs)")
NEEDS = [sockets.PROGRAM, *namespaces.NEEDS, "cc", "curl", "node"]
FIRST_PORT = 8000
STAND_IN = "The DPU is a network namespace on the host's cores."

METHOD = """\
The host and the DPU are two network namespaces with a veth between them. They share this \
machine's cores and nothing slows either, so a placement changes only the path of the messages. As \
in the paper, functions do not use hetero-netns. Every function is a warm process, one message is \
in flight, and connections stay open. Each result is checked.

HTTP is the language's own client and server, without the frameworks of the paper's baseline. \
Molecule-style sends each message as a line of JSON through a Unix socket to a relay in C, which \
stands for the shim, and through another to the function. It never crosses the veth, as Molecule \
has RDMA there. hetero-socket sends the same lines on a TCP connection under the library. Two more \
series tell the library's part from that of leaving HTTP: the same lines on kernel TCP, and the \
unchanged HTTP functions under the library."""


@dataclass(frozen=True)
class Chain:
    script: str
    steps: Sequence[str]
    data: Any
    result: Any


class Rig:
    """Each step of each chain as a process on each side, with and without hetero-socket."""

    def __init__(self, lab: Lab, chains: Mapping[str, Chain]) -> None:
        target, self._chains = lab.target, chains
        host = Namespace(target, "host")
        self._spaces = {"host": host, "dpu": Namespace(target, "dpu", beside=host)}
        addresses = dict(zip(self._spaces, host.link(self._spaces["dpu"], 1), strict=True))
        self._paths = {"kernel": sockets.Kernel(), "socket": sockets.Broker(target, "broker")}
        relay = sockets.compiled(target, "relay", workloads.source("relay.c"))
        ports, self._directory = itertools.count(FIRST_PORT), dict[str, dict[str, Any]]()

        for app, chain in chains.items():
            places = list(itertools.product(range(len(chain.steps)), self._spaces, self._paths))
            for stage, side, path in places:
                name = self._name(app, stage, side, path)
                own: dict[str, Any] = {
                    "host": addresses[side],
                    "http": next(ports),
                    "tcp": next(ports),
                }
                self._directory[name] = own | {"socket": f"{name}.sock", "relay": f"{name}.relay"}
            file = target.write(f"{app}.json", json.dumps(self._directory))
            function = [*workloads.command(target, chain.script), file]
            for stage, side, path in places:
                own = self._directory[name := self._name(app, stage, side, path)]
                command = [*self._paths[path].prefix, *function, name]
                self._spaces[side].start(name, command, [own["http"], own["tcp"]])
                if stage and path == "kernel":
                    target.start(f"{name}-relay", [relay, own["relay"], own["socket"]])
                    target.await_output(f"{name}-relay", "(ready)")
        for space in self._spaces.values():
            space.settle()

    @staticmethod
    def _name(app: str, stage: int, side: str, path: str) -> str:
        """Messages hold names, so those of the series are equally long."""
        return f"{app}{stage}{side[0]}{path[0]}"

    def time(self, app: str, sides: Sequence[str], series: str, seconds: float) -> float:
        """The chain's mean latency in microseconds, with its steps on `sides` in turn."""
        chain, (transport, path) = self._chains[app], SET_UPS[series]
        places = zip(range(len(chain.steps)), itertools.cycle(sides))
        names = [self._name(app, stage, side, path) for stage, side in places]
        steps = list(zip(chain.steps, names, strict=True))
        message = {"transport": transport, "steps": steps, "data": chain.data}
        url = "http://{host}:{http}/time".format(**self._directory[names[0]])
        with self._paths[path].carrying():
            order = json.dumps({"message": message, "seconds": seconds})
            said = json.loads(self._spaces[sides[0]].fetch(url, order))
        if said["result"] != chain.result:
            raise OffpathError(f"{app} on {SERIES[series]} gave {said['result']!r}")
        return float(said["latency_us"])

    def warm_up(self, placements: Mapping[str, Sequence[str]], seconds: float) -> None:
        for app, sides, series in itertools.product(self._chains, placements.values(), SERIES):
            self.time(app, sides, series, seconds)
