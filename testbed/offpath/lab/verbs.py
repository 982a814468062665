"""The verbs profiler and the KRCore-style baseline, as experiments run them on a target."""

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from offpath.targets import Place, Target, Unsupported
from offpath.targets.target import PROBE, Fidelity
from offpath.targets.vm import Vm

PROFILER, BASELINE = "offpath-verbs", "offpath-shared-qp"
CLIENT, SERVER = Place(0), Place(1)
#: That a broker can have at a time.
MOST_CLIENTS = 128

#: Sums by verb: `calls`, `wall_ns`, `driver_ns`, `user_ns` and `kernel_ns`.
Round = Mapping[str, Mapping[str, int]]
Operation = Literal["read", "write", "send"]


def _driver(target: Target, place: Place) -> str:
    """Of the RDMA device on the fabric. One in software has no place on a bus, and so none."""
    probe = json.loads(target.run(PROBE, place=place))
    if not probe["rdma_device"]:
        cause = probe["verbs"].partition("; ")[0]
        raise Unsupported(
            f"it needs an RDMA device in each worker's host, and {cause}; try `--target vm`"
        )
    link = f"/sys/class/infiniband/{probe['rdma_device']}/device/driver"
    return target.run(["sh", "-c", 'readlink "$0" || true', link], place=place).strip()


def find_devices(target: Target, places: Sequence[Place]) -> None:
    """Fails unless each place has an RDMA device. With real NICs, the fidelity is `hardware`."""
    if isinstance(target, Vm):
        for place in places:
            target.cluster.guest(place)
        return
    drivers = [_driver(target, it) for it in places]
    if target.fidelity == "software" and all(drivers):
        target.fidelity = "hardware"


def mlx5_fidelity(target: Target) -> Fidelity:
    """For samples of what mlx5 costs the client. Another maker's NIC only stands in for that."""
    if target.fidelity != "hardware":
        return target.fidelity
    return "hardware" if "mlx5" in _driver(target, CLIENT) else "software"


def offer_cpus(target: Target, wanted: int) -> int:
    """How many CPUs the client's host has, once a guest has been given up to `wanted`."""
    if isinstance(target, Vm):
        target.refit(CLIENT, cores=min(wanted, len(os.sched_getaffinity(0))))
    return int(target.run(["nproc"], place=CLIENT))


def profile(target: Target, **options: object) -> dict[str, list[Round]]:
    """The rounds of `offpath verbs profile`, by series. The host's own cache is left alone."""
    flags = [f"--{name}" if it is True else f"--{name}={it}" for name, it in options.items()]
    # On vm the scratch folder is a share, far slower than the tmpfs that a host's cache is on.
    scratch = "/tmp/verbs" if isinstance(target, Vm) else f"{target.write('verbs', '')}.d"
    command = ["env", f"OFFPATH_VERBS_CACHE={scratch}", PROFILER, "profile", "--json", *flags]
    rounds: dict[str, list[Round]] = {}
    for it in json.loads(target.run(command, place=CLIENT))["rounds"]:
        rounds.setdefault(it["series"], []).append(it["verbs"])
    return rounds


def with_store_key(target: Target, name: str) -> list[str]:
    """What goes before the commands of a store and of its callers, to give them one new key."""
    file = target.write(f"{name}.key", secrets.token_hex(32))
    return ["sh", "-c", 'OFFPATH_STORE_KEY=$(cat "$0") exec "$@"', file]


@dataclass(frozen=True)
class Paths:
    """A peer on one worker, and on the other a broker with shared queue pairs to it."""

    target: Target
    peer: str
    socket: str
    keyed: Sequence[str]

    @classmethod
    def start(cls, target: Target, clients: int = 1) -> "Paths":
        find_devices(target, [CLIENT, SERVER])
        keyed = with_store_key(target, "peer")
        target.start("peer", [*keyed, BASELINE, "peer"], place=SERVER)
        peer = target.await_output("peer", r"listening on (\S+)")
        socket = f"@offpath-shared-qp-{peer}"
        serve = [*keyed, BASELINE, "serve", f"--socket={socket}", f"--peer={peer}"]
        target.start("broker", [*serve, f"--clients={clients}"], place=CLIENT)
        target.await_output("broker", "(ready)")
        return cls(target, peer, socket, keyed)

    def stop(self) -> None:
        for name in ("broker", "peer"):
            self.target.stop(name)

    def load(
        self,
        operation: Operation,
        size: int,
        seconds: float,
        points: Sequence[tuple[str, int, int]],
    ) -> list[dict[str, Any]]:
        """A point is `direct` or `shared`, its threads, and the requests in each one's batches."""
        command = [*self.keyed, BASELINE, "load", f"--peer={self.peer}", f"--socket={self.socket}"]
        command += [f"--operation={operation}", f"--size={size}", f"--seconds={seconds}"]
        command += [":".join(map(str, point)) for point in points]
        return [json.loads(line) for line in self.target.run(command, place=CLIENT).splitlines()]
