"""HTTP load at an offered rate, whatever becomes of the earlier requests.

It comes from `offpath-load open-loop`, which `docs/load.md` describes.
"""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from offpath.base.errors import OffpathError
from offpath.lab.wrk import pinned
from offpath.targets import Place, Service, Target


@dataclass(frozen=True)
class Report:
    """Of the requests that were due after the warm-up. Latency counts from when each was due."""

    seconds: float
    offered: int
    #: Their responses by status, however late they came.
    statuses: dict[str, int]
    #: Those with no response. In the latencies, each is slower than any that was answered.
    unanswered: int
    #: The same, with those of the warm-up.
    lost: int
    first_error: str | None
    #: The requests that left within `seconds`, whenever they were due.
    sent: int
    #: Likewise the responses that came, by status.
    completed: dict[str, int]
    #: The mean.
    latency_ms: float
    p50_ms: float
    p99_ms: float
    max_ms: float
    #: Pairs of a latency in milliseconds and a number of requests, which add up to `offered`.
    histogram: Sequence[Sequence[float]]
    #: The part of it that got a status other than 2xx.
    error_histogram: Sequence[Sequence[float]]
    #: How long after they were due the generator itself sent them. It is part of their latency.
    late_p50_ms: float
    late_p99_ms: float
    late_max_ms: float
    connections: int

    def rate(self, status: int) -> float:
        """The responses with this status that came in a second."""
        return self.completed.get(str(status), 0) / self.seconds

    @property
    def shed(self) -> float:
        """Among the requests that were not served, the share that got 503."""
        return self.statuses.get("503", 0) / max(self.offered - _successes(self.statuses), 1)

    def as_sample(self) -> dict[str, float]:
        """`rps` is what was served in time, which falls behind what is offered at overload."""
        served = _successes(self.statuses)
        if served == 0:
            cause = self.first_error or f"the statuses were {self.statuses}"
            raise OffpathError(f"none of {self.offered} requests succeeded: {cause}")
        return {
            "rps": _successes(self.completed) / self.seconds,
            "latency_ms": self.latency_ms,
            "p50_ms": self.p50_ms,
            "p99_ms": self.p99_ms,
            "errors": self.offered - served,
        }


def _successes(statuses: Mapping[str, int]) -> int:
    return sum(count for status, count in statuses.items() if status.startswith("2"))


def load(
    target: Target,
    server: Service | str,
    path: str = "/",
    rate: float | None = None,
    seconds: float | None = None,
    warm_up: float = 0,
    arrivals: Literal["fixed", "poisson"] = "fixed",
    seed: int = 1,
    method: str = "GET",
    headers: Mapping[str, str] = {},
    body: str = "",
    prefix: Sequence[str] = (),
    place: Place | None = None,
    trace: Sequence[float] | None = None,
    patience: float | None = None,
    cpus: Sequence[int] = (),
) -> Report:
    """Offers a service, or an `IP:PORT`, `rate` requests a second for `seconds`.

    In place of a rate, `trace` gives the second at which each request is due. `prefix` goes before
    the command, to enter a namespace or to preload a library. `cpus` are the cores that it may use.
    """

    def scratch(text: str) -> str:
        return target.write(f"open-loop-{secrets.token_hex(4)}", text)

    options: dict[str, object] = {
        "path": path,
        "method": method,
        "rate": rate,
        "seconds": seconds,
        "warm-up": warm_up,
        "patience": patience,
        "body-file": scratch(body) if body else None,
    }
    if trace is None:
        options |= {"arrivals": arrivals, "seed": seed}
    else:
        options["trace"] = scratch("".join(f"{due:.9f}\n" for due in trace))
    words = [f"--{name}={value}" for name, value in options.items() if value is not None]
    words += [f"--header={name}: {value}" for name, value in headers.items()]
    address = server.address if isinstance(server, Service) else server
    output = target.run(
        [*pinned(cpus), *prefix, "offpath-load", "open-loop", address, *words], place=place
    )
    report, _ = json.JSONDecoder().raw_decode(output.rpartition("report: ")[2])
    return Report(**report)
