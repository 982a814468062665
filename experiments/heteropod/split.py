"""A host and its stand-in DPU, and a pod that hetero-netns splits across them."""

import json
import secrets
import time
from collections.abc import Callable
from functools import partial

from offpath.base.errors import OffpathError
from offpath.lab import namespaces, sockets
from offpath.lab.namespaces import Namespace
from offpath.targets import Target

PROGRAM = "offpath-netns"
NEEDS = [PROGRAM, *namespaces.NEEDS, "nft"]
NO_ROOT = "it needs root, for hetero-netns"
SIDES = ("host", "dpu")
#: The paper's DPU, and what takes its place on every target.
DEVICE, STAND_IN = "a BlueField", "a namespace on the host's cores"
LOCALHOST, LINK_PORT, PAIR = "127.0.0.1", 7479, "pod"
TIME_LIMIT_S, POLL_S = 30, 0.02


def broker(target: Target) -> sockets.Broker:
    """One for both halves of a pod, whose memory is here the same."""
    return sockets.Broker(target, "broker", ["--joined"])


def _until(what: str, is_so: Callable[[], object]) -> None:
    give_up = time.monotonic() + TIME_LIMIT_S
    while not is_so():
        if time.monotonic() > give_up:
            raise OffpathError(f"hetero-netns took over {TIME_LIMIT_S} s to {what}")
        time.sleep(POLL_S)


class Machine:
    """Two network namespaces, with a veth for the link between a host and its DPU."""

    def __init__(self, target: Target) -> None:
        host = Namespace(target, "host")
        self.sides = {"host": host, "dpu": Namespace(target, "dpu", beside=host)}
        self.addresses = dict(zip(SIDES, host.link(self.sides["dpu"], 0), strict=True))


class Pod:
    """Two more namespaces. Give the host's half any address before they are joined."""

    def __init__(self, target: Target) -> None:
        self._target, self._key = target, target.write("netns.key", secrets.token_hex(32))
        target.run(["chmod", "600", self._key])
        self.halves = {side: Namespace(target, f"{side}-half") for side in SIDES}

    def _command(self, side: str, *words: str) -> list[str]:
        return [PROGRAM, *words, "--state-dir", f"{self._key}.{side}"]

    def _answers(self, side: str) -> bool:
        try:
            self._target.run(self._command(side, "status"))
        except OffpathError:
            return False
        return True

    def join(self, machine: Machine) -> None:
        link = ["--link", f"{machine.addresses['dpu']}:{LINK_PORT}", "--key-file", self._key]
        # The DPU's daemon listens, so with it first the host's need not dial twice.
        for side in reversed(SIDES):
            daemon = self._command(side, "daemon", "--side", side, *link)
            machine.sides[side].start(f"{side}-daemon", daemon)
            _until(f"start on the {side}", partial(self._answers, side))
            self._target.run(self._command(side, "join", PAIR, self.halves[side].path))
        for side in SIDES:
            self._target.run(self._command(side, "status", PAIR, "--wait", str(TIME_LIMIT_S)))

    def _knows(self, side: str, other: str) -> bool:
        [pair] = json.loads(self._target.run(self._command(side, "status", "--json")))["pairs"]
        return {f"tcp/{port}" for port in self.halves[other].ports} <= set(pair["remote"])

    def settle(self) -> None:
        """Waits until its programs listen, and each half has heard of the other's ports."""
        for side, other in (SIDES, SIDES[::-1]):
            self.halves[other].settle()
            _until(f"tell the {side} of its ports", partial(self._knows, side, other))
