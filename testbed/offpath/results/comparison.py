"""`offpath compare`: how two runs differ in their set-up, their measures and their verdicts."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from offpath.results import estimates, interference
from offpath.results.columns import ERRORS, REPEAT, SERIES, Columns
from offpath.results.estimates import Estimate
from offpath.results.samples import Samples
from offpath.results.store import Run, has_earlier_rule

Point = tuple[Any, ...]
#: A measure's value at each point, in each repeat.
Values = Mapping[Point, Mapping[Any, float]]

_SET_UP = ["offpath_version", "git_revision", "lock_hashes", "machine", "target", "quick", "seed"]


@dataclass(frozen=True)
class Difference:
    what: str
    a: Any
    b: Any


@dataclass(frozen=True)
class Change:
    experiment: str
    #: The series, or with `by_point` every axis.
    where: Mapping[str, Any]
    measure: str
    #: How many points of the sweep it averages.
    points: int
    a: float
    b: float
    #: From A to B, in `unit`: percent, or the measure's own where some values are not positive.
    change: float
    unit: str
    #: Its 95% interval. None if a run has a single repeat.
    interval: tuple[float, float] | None
    is_significant: bool | None

    def as_row(self) -> list[str]:
        def signed(value: float) -> str:
            return f"{'+' * (value > 0)}{estimates.significant(value)}{self.unit}"

        interval = " to ".join(map(signed, self.interval)) if self.interval else "one repeat"
        return [
            self.experiment,
            " ".join(
                f"{it}" if axis == SERIES else f"{axis}={it}" for axis, it in self.where.items()
            ),
            self.measure,
            *map(estimates.significant, (self.a, self.b)),
            f"{signed(self.change)} ({interval})",
            {True: "yes", False: "no", None: "-"}[self.is_significant],
        ]


@dataclass
class Comparison:
    set_up: list[Difference] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    verdicts: list[Difference] = field(default_factory=list)
    #: Experiments that could not be compared, each with the reason.
    left_out: dict[str, str] = field(default_factory=dict)
    #: Experiments during which something else had the CPUs, with how much of them in each run.
    disturbed: list[Difference] = field(default_factory=list)
    #: How many claims that need no hardware both runs have, and how many of those have one verdict.
    judged: int = 0
    agreeing: int = 0


def _differences(name: str, a: Any, b: Any) -> Iterator[Difference]:
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _differences(f"{name}.{key}", a.get(key), b.get(key))
    elif a != b:
        yield Difference(name, a, b)


def _values(samples: Samples, columns: Columns, measure: str) -> Values:
    found: dict[Point, dict[Any, list[float]]] = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        value = columns.numbers(sample).get(measure, math.nan)
        if math.isfinite(value):
            found[tuple(sample.get(it) for it in columns.axes)][sample.get(REPEAT)].append(value)
    return {
        point: {repeat: statistics.fmean(values) for repeat, values in repeats.items()}
        for point, repeats in found.items()
    }


def _by_repeat(values: Values, points: Sequence[Point]) -> list[list[float]]:
    """Only repeats that have every point, since each is to be one observation of the same thing."""
    whole = set.intersection(*(set(values[point]) for point in points))
    return [[values[point][repeat] for point in points] for repeat in sorted(whole, key=str)]


def _change(
    experiment: str, where: dict[str, Any], measure: str, *sides: list[list[float]]
) -> Change:
    # Ratios weigh every point alike, where a plain mean would follow the largest.
    is_ratio = all(value > 0 for side in sides for repeat in side for value in repeat)
    scale, back = (math.log, math.exp) if is_ratio else (float, float)
    before, after = ([statistics.fmean(map(scale, repeat)) for repeat in side] for side in sides)
    a, b = statistics.fmean(before), statistics.fmean(after)
    has_interval = min(len(before), len(after)) > 1
    found = estimates.difference(before, after) if has_interval else Estimate(b - a, 0, 0)
    change, low, high = (
        100 * math.expm1(it) if is_ratio else it for it in (found.value, found.low, found.high)
    )
    return Change(
        experiment=experiment,
        where=where,
        measure=measure,
        points=len(sides[0][0]),
        a=back(a),
        b=back(b),
        change=change,
        unit="%" if is_ratio else "",
        interval=(low, high) if has_interval else None,
        is_significant=not low <= 0 <= high if has_interval else None,
    )


def _changes(id_: str, a: Run, b: Run, by_point: bool) -> Iterator[Change]:
    """Over the points that both runs have."""
    samples = a.samples(id_), b.samples(id_)
    columns = a.columns(id_, samples[0])
    kept = [axis for axis in columns.axes if by_point or axis == SERIES]
    for measure in columns.measures:
        before, after = (_values(side, columns, measure) for side in samples)
        groups: dict[Point, list[Point]] = defaultdict(list)
        for point in filter(after.__contains__, before):
            groups[tuple(point[columns.axes.index(axis)] for axis in kept)].append(point)
        for group in sorted(groups, key=lambda it: [(isinstance(x, str), x) for x in it]):
            # Where a timeline ends differs from repeat to repeat.
            repeats = {it: len(before[it]) + len(after[it]) for it in groups[group]}
            most = max(repeats.values())
            points = [it for it, count in repeats.items() if count == most]
            sides = [_by_repeat(values, points) for values in (before, after)]
            if all(sides):
                change = _change(id_, dict(zip(kept, group, strict=True)), measure, *sides)
                if measure != ERRORS or change.a or change.b:
                    yield change


def _definition(result: Mapping[str, Any]) -> dict[str, Any]:
    rule = "an earlier rule" if has_earlier_rule(result) else "today's rule"
    return {"revision": result.get("revision", 1), "judged_by": rule}


def _disturbance(result: Mapping[str, Any]) -> str:
    if "disturbed" not in result:
        return "not recorded"
    return interference.describe(result["interference"]) if result["disturbed"] else "no"


def compare(a: Run, b: Run, by_point: bool = False) -> Comparison:
    found = Comparison()
    for key in _SET_UP:
        found.set_up += _differences(key, a.manifest.get(key), b.manifest.get(key))
    for id_ in dict.fromkeys([*a.ids, *b.ids]):
        results = [run.result(id_) or {"status": "not run"} for run in (a, b)]
        if any(result["status"] != "ok" for result in results):
            found.left_out[id_] = "{status} in A, ".format(**results[0])
            found.left_out[id_] += "{status} in B".format(**results[1])
            continue
        found.set_up += _differences(id_, *(run.manifest["parameters"][id_] for run in (a, b)))
        found.set_up += _differences(id_, *map(_definition, results))
        if any(result.get("disturbed") for result in results):
            found.disturbed.append(Difference(id_, *map(_disturbance, results)))
        verdicts = [{claim["text"]: claim["verdict"] for claim in it["claims"]} for it in results]
        found.verdicts += [
            Difference(f"{id_}: {text}", verdict, verdicts[1][text])
            for text, verdict in verdicts[0].items()
            if verdicts[1].get(text, verdict) != verdict
        ]
        pairs = [{it, verdicts[1][text]} for text, it in verdicts[0].items() if text in verdicts[1]]
        found.judged += sum(pair != {"needs-hardware"} for pair in pairs)
        found.agreeing += sum(len(pair - {"needs-hardware"}) == len(pair) == 1 for pair in pairs)
        if changes := list(_changes(id_, a, b, by_point)):
            found.changes += changes
        else:
            found.left_out[id_] = "the runs have no point in common"
    return found
