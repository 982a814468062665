"""Chains of functions on a host and its DPU: the set-up that Figures 9 and 10 share."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offpath.base.errors import OffpathError
from offpath.lab import Lab, namespaces, sockets
from offpath.lab.namespaces import Network
from offpath.lab.worker import Worker
from offpath.results.estimates import Estimate
from offpath.results.samples import Samples

from . import split, workloads

SERIES = {
    "http": "HTTP",
    "molecule": "Molecule-style",
    "socket": "hetero-socket",
    "lines": "JSON lines (ours)",
    "lines-socket": "JSON lines on hetero-socket (ours)",
}
#: How each series' functions call one another, and which processes they are.
SET_UPS = {
    "http": ("http", "kernel"),
    "molecule": ("ipc", "kernel"),
    "socket": ("http", "socket"),
    "lines": ("tcp", "kernel"),
    "lines-socket": ("tcp", "socket"),
}
LATENCY = ("latency_us", "Latency (µs)")
NEEDS = [sockets.PROGRAM, *split.NEEDS, "curl", "node"]
ON_THE_HOST = "With every function on the host, the one placement that needs no DPU."
#: Of the warm-up, which is for Node.js to compile its HTTP. Lines make as many calls in less time.
#: Python compiles nothing, and calls between the sides reach processes that are warm already.
LINES_SHARE, CONNECTING_SHARE = 0.25, 0.05
#: However short it is, it has enough messages to bring a connection to shared memory.
WARM_UP_MESSAGES = 100

METHOD = f"""\
{split.WHERE} Nothing slows it, so a placement then changes only the path of the messages. \
The library's series run in a pod that hetero-netns splits, which the paper's functions do \
without. The others cross the bare link between host and DPU. Every function is a process \
that is started and warmed up anew for each repeat. One message is in flight, connections stay \
open, and each sample's last result is checked. A quick run's warm-up may end before Node.js has \
optimised all of its HTTP.

HTTP is the language's own client and server, without the frameworks of the paper's baseline. \
hetero-socket is the same HTTP function, unchanged, under the library. Molecule-style sends each \
message as a line of JSON through a Unix socket to a relay in C, which stands for the shim, and \
through another to the function. Molecule's shims have RDMA between them, so a DPU and its host \
have a relay each, joined by hetero-socket; a namespace needs only the one. Two series \
that the paper does not have show what leaving HTTP gains: those lines on a TCP connection, \
without and with the library."""


@dataclass(frozen=True)
class Chain:
    script: str
    steps: Sequence[str]
    data: Any
    result: Any


class Rig:
    """Each step of each chain as a process on each side, with and without hetero-socket."""

    def __init__(self, lab: Lab, chains: Mapping[str, Chain]) -> None:
        self.worker = worker = Worker(lab.target)
        self._target, self._chains = lab.target, chains
        for it in {worker.host, worker.dpu}:
            worker.need(it, [*NEEDS, "python3"])
        self._machine, source = split.Machine(worker), workloads.source("relay.c")
        self._paths = {"kernel": sockets.Kernel(), "socket": self._machine.broker()}
        self._relays = {
            it: sockets.compiled(it, "relay", source) for it in {worker.host, worker.dpu}
        }
        self._directory = dict[str, dict[str, Any]]()
        self._pod = None
        if namespaces.is_root(worker.host):
            self._pod = split.Pod(split.Daemons(self._machine), "pod")
            self._pod.join()
        else:
            lab.missing["Calls between host and DPU"] = f"{split.NO_ROOT}."
        for app in chains:
            self._start(app)
        for space in self._machine.sides.values():
            space.settle()
        if self._pod:
            self._pod.settle()

    def _space(self, side: str, path: str) -> Network:
        return (self._pod.halves if self._pod and path == "socket" else self._machine.sides)[side]

    def _start(self, app: str) -> None:
        target, chain = self._target, self._chains[app]
        places = list(itertools.product(range(len(chain.steps)), split.SIDES, self._paths))
        for stage, side, path in places:
            name = self._name(app, stage, side, path)
            self._directory[name] = {
                "host": split.LOCALHOST if path == "socket" else self._machine.addresses[side],
                "http": self._machine.new_port(),
                "tcp": self._machine.new_port(),
                "socket": f"{target.own_folder}/{name}.sock",
                "relay": f"{target.own_folder}/{name}.relay",
            }
        file = target.write(f"{app}.json", json.dumps(self._directory))
        function = [*workloads.command(target, chain.script), file]
        for stage, side, path in places:
            own = self._directory[name := self._name(app, stage, side, path)]
            if stage and path == "kernel":
                self._start_relays(name, side)
            command = [*self._paths[path].prefix, *function, name]
            self._space(side, path).start(name, command, [own["http"], own["tcp"]])

    def _start_relays(self, name: str, side: str) -> None:
        """A caller on either side finds the function's relay at the same path."""
        own, machine = self._directory[name], self._machine.targets[side]
        machine.start(f"{name}-relay", [self._relays[machine], own["relay"], own["socket"]])
        self._target.await_output(f"{name}-relay", "(ready)")
        if self.worker.model and self._pod:
            port = self._machine.new_port()
            for it, half in self._pod.halves.items():
                ends = [port, own["socket"]] if it == side else [own["relay"], port]
                relay = [*self._paths["socket"].prefix, self._relays[half.target], *map(str, ends)]
                half.start(f"{name}-{it}-shim", relay, [port] * (it == side))
                self._target.await_output(f"{name}-{it}-shim", "(ready)")

    @staticmethod
    def _name(app: str, stage: int, side: str, path: str) -> str:
        """Messages hold names, so those of the series are equally long."""
        return f"{app}{stage}{side[0]}{path[0]}"

    def time(self, app: str, sides: Sequence[str], series: str, seconds: float) -> float:
        """The chain's mean latency in microseconds, with its steps on `sides` in turn."""
        with self._paths[SET_UPS[series][1]].carrying():
            return self._send(app, sides, series, {"seconds": seconds, "least": 1})

    def _send(
        self, app: str, sides: Sequence[str], series: str, extent: Mapping[str, float]
    ) -> float:
        chain, (transport, path) = self._chains[app], SET_UPS[series]
        places = zip(range(len(chain.steps)), itertools.cycle(sides))
        names = [self._name(app, stage, side, path) for stage, side in places]
        steps = list(zip(chain.steps, names, strict=True))
        message = {"transport": transport, "steps": steps, "data": chain.data}
        url = "http://{host}:{http}/time".format(**self._directory[names[0]])
        order = json.dumps({"message": message, **extent})
        said = json.loads(self._space(sides[0], path).fetch(url, order))
        if said["result"] != chain.result:
            raise OffpathError(f"{app} on {SERIES[series]} gave {said['result']!r}")
        return float(said["latency_us"])

    def warm_up(self, placements: Mapping[str, Sequence[str]], seconds: float) -> list[str]:
        """Returns those of the placements that can run here."""
        able = [it for it, sides in placements.items() if self._pod or len(set(sides)) == 1]
        for app, placement, series in itertools.product(self._chains, able, SERIES):
            sides = placements[placement]
            if len(set(sides)) > 1 or self._chains[app].script.endswith(".py"):
                share = CONNECTING_SHARE
            else:
                share = 1 if SET_UPS[series][0] == "http" else LINES_SHARE
            self._send(app, sides, series, {"seconds": share * seconds, "least": WARM_UP_MESSAGES})
        return able


def gain(samples: Samples, slower: str, faster: str) -> Estimate:
    return samples.ratio(LATENCY[0], slower, faster)
