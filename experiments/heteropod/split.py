"""A host and its DPU, and pods that hetero-netns splits across them."""

import itertools
import json
from functools import partial

from offpath.base.errors import OffpathError
from offpath.lab import namespaces, sockets
from offpath.lab.namespaces import Namespace, Network
from offpath.lab.worker import Worker, ip_of
from offpath.results import claims
from offpath.results.claims import Claim
from offpath.results.samples import Samples
from offpath.targets import Unsupported

PROGRAM = "offpath-netns"
NEEDS = [PROGRAM, *namespaces.NEEDS, "nft"]
TARGETS, VM_PARTS = ("local", "vm", "inventory"), ("netns", "guest-programs")
NO_ROOT = "it needs root, for hetero-netns"
SIDES = ("host", "dpu")
#: The paper's DPU, and what takes its place on a target that has none.
DEVICE, STAND_IN = "a BlueField", "a namespace on the host's cores"
WHERE = f"On a target with no DPU, {STAND_IN} stands for it."
LOCALHOST, FIRST_PORT = "127.0.0.1", 8000
TIME_LIMIT_S = 50


def on_a_bluefield(samples: Samples, claim: Claim) -> Claim:
    return claims.only_on_hardware(samples, DEVICE, claim, "a DPU that has the host's cores")


class Machine:
    """The network of each side. With no DPU, those are two namespaces with a veth between them."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.targets = worker, {"host": worker.host, "dpu": worker.dpu}
        self._ports = itertools.count(FIRST_PORT)
        self.sides: dict[str, Network]
        if worker.model:
            self.sides = {side: Network(it) for side, it in self.targets.items()}
            self.addresses = {side: ip_of(it) for side, it in self.targets.items()}
        else:
            host = Namespace(worker.host, "host")
            self.sides = {"host": host, "dpu": (dpu := Namespace(worker.host, "dpu", beside=host))}
            self.addresses = dict(zip(SIDES, host.link(dpu, 0), strict=True))

    def new_port(self) -> int:
        """One that is free on both sides."""
        if self.worker.model:
            return int(self.worker.host.reserve_address().rpartition(":")[2])
        return next(self._ports)

    def broker(self) -> sockets.Broker:
        """For both halves of a pod."""
        worker, options = self.worker, ["--joined", *sockets.patience(self.worker.target)]
        if not worker.model:
            return sockets.Broker(worker.host, "broker", options)
        if sockets.has_rdma(worker):
            return sockets.Pair(worker, "broker", None, options)
        if window := worker.target.window():
            return sockets.Pair(worker, "broker", window, options)
        raise Unsupported(
            "it needs RDMA between the host and its DPU; see `offpath doctor --target`"
        )


class Daemons:
    """hetero-netns on both sides."""

    def __init__(self, machine: Machine) -> None:
        self.targets = machine.targets
        link = ["--link", f"{machine.addresses['dpu']}:{machine.new_port()}"]
        link += ["--key-file", sockets.cluster_key(machine.worker, "netns")]
        # The DPU's daemon listens, so with it first the host's need not dial twice.
        for side in reversed(SIDES):
            daemon = self._command(side, "daemon", "--side", side, *link)
            machine.sides[side].start(f"{side}-daemon", daemon)
            sockets.until(f"hetero-netns to start on the {side}", partial(self._answers, side))

    def _command(self, side: str, *words: str) -> list[str]:
        return [PROGRAM, *words, "--state-dir", f"{self.targets[side].own_folder}/netns.{side}"]

    def ask(self, side: str, *words: str) -> str:
        return self.targets[side].run(self._command(side, *words))

    def _answers(self, side: str) -> bool:
        try:
            self.ask(side, "status")
        except OffpathError:
            return False
        return True


class Pod:
    """A namespace on each side. Give the host's half any address before they are joined."""

    def __init__(self, daemons: Daemons, name: str) -> None:
        self._daemons, self._name = daemons, name
        self.halves = {it: Namespace(daemons.targets[it], f"{name}-{it}-half") for it in SIDES}

    def join(self, *options: str) -> None:
        """`options` are those of the host's `join`."""
        self._daemons.ask("dpu", "join", self._name, self.halves["dpu"].path)
        self._daemons.ask("host", "join", self._name, self.halves["host"].path, *options)
        for side in SIDES:
            self._daemons.ask(side, "status", self._name, "--wait", str(TIME_LIMIT_S))

    def _knows(self, side: str, other: str) -> bool:
        pairs = json.loads(self._daemons.ask(side, "status", "--json"))["pairs"]
        [pair] = (it for it in pairs if it["pair"] == self._name)
        return {f"tcp/{port}" for port in self.halves[other].ports} <= set(pair["remote"])

    def settle(self) -> None:
        """Waits until its programs listen, and each half has heard of the other's ports."""
        for side, other in (SIDES, SIDES[::-1]):
            self.halves[other].settle()
            sockets.until(f"the {side} to hear of a pod's ports", partial(self._knows, side, other))
