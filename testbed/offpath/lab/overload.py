"""A function of known capacity, offered more than that by an open-loop client."""

from collections.abc import Iterable
from pathlib import Path

from offpath.apps import Manifest
from offpath.lab import open_loop
from offpath.lab.open_loop import Report
from offpath.targets import Service, Target

PATH = "/slow"


def app(capacity: int, *, computes: bool, deadline: str = "5s") -> Manifest:
    """A function that `computes` needs a whole core to reach its capacity. Any other waits."""
    command = ["offpath-load", "slow-server", str(capacity), *["--compute"] * computes]
    return {
        "functions": {"slow": {"command": command}},
        "routes": [{"path": PATH, "function": "slow", "deadline": deadline}],
    }


def private_kib(pids: Iterable[int]) -> int:
    """The heaps and stacks of processes on this machine.

    Pools are left out: their size is fixed, but their pages count as resident once touched.
    """
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(status.partition("RssAnon:")[2].split()[0]) for status in statuses)


def offer(target: Target, service: Service, rate: int, seconds: float, warm_up: float) -> Report:
    return open_loop.load(target, service, PATH, rate, seconds, warm_up)
