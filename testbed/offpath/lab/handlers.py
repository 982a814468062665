"""Handlers that start cold, warm and by fork, in an app that runs wholly on one worker's host."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from offpath import apps
from offpath.base.errors import UsageError
from offpath.lab import verbs
from offpath.targets import Place, Target
from offpath.targets.vm import Vm
from offpath.targets.vm.image import Image

STARTS = {"cold": "Cold", "warm": "Warm", "fork": "Fork"}
#: The handlers in `handlers_timed.py`.
SCHEMES = {"none": "No RDMA", "stock": "Stock verbs", "swift": "Swift", "shared": "KRCore-style"}
OPERATIONS = ["WRITE", "READ", "SEND"]
NEEDS = [verbs.BASELINE, verbs.PROFILER, "runc"]


def chosen_starts(names: Sequence[str]) -> list[str]:
    """Checks an experiment's parameter `starts`."""
    wanted = {name.lower() for name in names}
    if unknown := wanted - STARTS.keys():
        raise UsageError(f"there is no start {min(unknown)!r}; choose among {', '.join(STARTS)}")
    return [it for it in STARTS if it in wanted]


def vary_kernels(target: Target, places: tuple[Place, Place]) -> None:
    """Guests get the newest kernel and the oldest. Real machines keep their own."""
    if isinstance(target, Vm) and (kernels := Image.kernels()):
        target.refit(places[0], kernels[0])
        target.refit(places[1], kernels[-1])


def _copy(target: Target, name: str) -> str:
    return target.write(name, files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _function(scheme: str, start: str, peer: str, broker: str) -> dict[str, Any]:
    own: dict[str, dict[str, Any]] = {
        "none": {},
        "stock": {"env": {"SET_UP": peer}},
        # One request comes at a time, so a spare would only take CPU time from the start.
        "swift": {"rdma": {"peers": [peer], "queue_pairs": 1, "spare": 1}},
        "shared": {"env": {"BROKER": broker}},
    }
    # A fork needs an INIT, which its first request starts.
    scale = {"min": 0, "max": 1, "keep_warm": "1h" if start == "fork" else "0s"}
    return {"handler": f"handlers_timed.{scheme}", "start": start, "scale": scale} | own[scheme]


@dataclass(frozen=True)
class App:
    target: Target
    place: Place
    #: The client's command, but for its pause and its functions.
    client: Sequence[str]

    @classmethod
    def deploy(
        cls, target: Target, place: Place, other: Place, functions: Iterable[tuple[str, str]]
    ) -> "App":
        """Each function is a scheme and a start. Their peer is at `other`."""
        name, address = f"handlers{place.node + 1}", target.reserve_address(place)
        keyed = verbs.with_store_key(target, name)
        target.start(f"{name}-peer", [*keyed, verbs.BASELINE, "peer"], place=other)
        peer = target.await_output(f"{name}-peer", r"listening on (\S+)")
        broker = f"@offpath-shared-qp-{peer}"
        serve = [*keyed, verbs.BASELINE, "serve", f"--socket={broker}", f"--peer={peer}"]
        target.start(f"{name}-broker", serve, place=place)

        specs = {"-".join(it): _function(*it, peer, broker) for it in functions}
        manifest = {
            "tenants": {"default": {"direct_rdma": True, "buffers": 64}},
            "functions": specs,
            "routes": [{"path": f"/{it}", "function": it, "deadline": "120s"} for it in specs],
        }
        _copy(target, "handlers_timed.py")
        file = target.write(f"{name}.toml", apps.as_toml(manifest))
        # On vm the scratch folder is a share, which is slow and can hold no socket.
        own = f"/run/{name}" if isinstance(target, Vm) else file
        env = ["env", f"OFFPATH_STATE_DIR={own}.state", f"OFFPATH_VERBS_CACHE={own}.cache"]
        # A container cannot write to the host's cache.
        target.run([*env, verbs.PROFILER, "profile", "--rounds=2"], place=place)
        target.await_output(f"{name}-broker", "(ready)")
        up = ["offpathd", "up", file, f"--listen={address}"]
        target.start(name, [*keyed, *env, *up], place=place)
        target.await_output(name, "(offpath: serving)")
        return cls(target, place, [*env, "python3", _copy(target, "handlers_client.py"), address])

    def call(self, functions: Iterable[tuple[str, str]], pause: float) -> list[dict[str, Any]]:
        """One after another, each after `pause` seconds. A report has its times, or an `error`."""
        command = [*self.client, str(pause), *map("-".join, functions)]
        return [json.loads(it) for it in self.target.run(command, place=self.place).splitlines()]
