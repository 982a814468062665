"""A row of the benchmarks' table, and the usual ways to arrive at one."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from offpath.lab import Lab
from offpath.results import estimates
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Samples

#: Of wrk.
CLIENTS = 60


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    comparison: str
    unit: str
    ours: float
    peer: float | None
    #: A ratio, or with no peer the measure itself.
    result: Estimate
    at_least: float | None = None
    at_most: float | None = None
    #: Whether something else had the CPUs meanwhile.
    disturbed: bool = False

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.result.value <= (self.at_most or float("inf"))

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "met": self.met}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Result":
        own = {it.name: stored[it.name] for it in fields(cls)}
        own["result"] = Estimate(**stored["result"])
        return cls(**own)

    def as_row(self) -> list[str | None]:
        unit = self.unit if self.peer is None else "×"
        bounds = [("≥", self.at_least), ("≤", self.at_most)]
        return [
            self.name + " (disturbed)" * self.disturbed,
            self.comparison,
            *(None if it is None else significant(it) + self.unit for it in (self.ours, self.peer)),
            self.result.describe(unit),
            ", ".join(f"{sign} {bound:g}{unit}" for sign, bound in bounds if bound),
            "yes" if self.met else "no",
        ]


def beside(samples: Samples, peer: str, name: str, at_least: float, how: str = "") -> Result:
    return Result(
        name=name,
        comparison=f"throughput against {peer}{how}",
        unit="/s",
        ours=samples.where(series="ours").mean("rps").value,
        peer=samples.where(series=peer).mean("rps").value,
        result=samples.ratio("rps", "ours", peer),
        at_least=at_least,
    )


def alone(name: str, comparison: str, unit: str, values: Sequence[float], **goal: Any) -> Result:
    mean = estimates.mean(values)
    return Result(
        name=name, comparison=comparison, unit=unit, ours=mean.value, peer=None, result=mean, **goal
    )


def cpu_percent(lab: Lab, pids: Sequence[int]) -> float:
    used, began = lab.target.cpu_seconds(pids), time.monotonic()
    time.sleep(lab.parameters["seconds"])
    return 100 * (lab.target.cpu_seconds(pids) - used) / (time.monotonic() - began)
