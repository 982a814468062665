"""A function of known capacity, offered more than that by an open-loop client."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from offpath.apps import Manifest
from offpath.targets import Service, Target

PATH = "/slow"


@dataclass(frozen=True)
class Report:
    """As `offpath-load open-loop` gives it."""

    seconds: float
    offered: int
    statuses: dict[str, int]
    p99_ms: float
    lost: int
    connections: int

    def rate(self, status: int) -> float:
        return self.statuses.get(str(status), 0) / self.seconds

    @property
    def shed(self) -> float:
        """Among the requests that were not served, the share that got 503."""
        unserved = self.lost + sum(self.statuses.values()) - self.statuses.get("200", 0)
        return self.statuses.get("503", 0) / max(unserved, 1)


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
    options = {"path": PATH, "rate": rate, "seconds": seconds, "warm-up": warm_up}
    words = [f"--{name}={value}" for name, value in options.items()]
    output = target.run(["offpath-load", "open-loop", service.address, *words])
    return Report(**json.loads(output.rpartition("report: ")[2]))
