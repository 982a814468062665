"""What the authors' scripts derive from each packet's times."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from offpath.lab.nic import Journey
from offpath.results.samples import jain


def of(tenant: int, journeys: Sequence[Journey]) -> list[Journey]:
    return [it for it in journeys if it.tenant == tenant]


def mpps(journeys: Sequence[Journey]) -> float:
    """From the first kernel's start to the last one's end."""
    span = max(it.ended for it in journeys) - min(it.started for it in journeys)
    return 1000 * len(journeys) / span


def completion(journeys: Sequence[Journey]) -> float:
    """The mean cycles for which a kernel holds its PU."""
    return fmean(it.ended - it.started for it in journeys)


class Step(NamedTuple):
    start: int
    end: int
    #: By tenant.
    shares: dict[int, float]
    #: Jain's index among the tenants with a backlog, and 1 if there is none.
    fairness: float


def steps(journeys: Sequence[Journey], share: Callable[[Journey], float]) -> Iterator[Step]:
    """`share` is what a kernel counts for while it runs."""
    changes: dict[int, list[Journey]] = {}
    for it in journeys:
        for time in {it.scheduled, it.started, it.ended}:
            changes.setdefault(time, []).append(it)
    running: set[Journey] = set()
    backlogs = Counter[int]()
    for start, end in itertools.pairwise(sorted(changes)):
        for it in changes[start]:
            if it.scheduled == start:
                backlogs[it.tenant] = it.backlog
            (running.add if it.started <= start < it.ended else running.discard)(it)
        shares = dict.fromkeys(backlogs, 0.0)
        for it in sorted(running):
            shares[it.tenant] += share(it)
        rivals = [shares[it] for it in +backlogs]
        yield Step(start, end, shares, jain(rivals) if any(rivals) else 1)


def mean(timeline: Sequence[Step], value: Callable[[Step], float], start: int, end: int) -> float:
    overlaps = ((min(end, it.end) - max(start, it.start), it) for it in timeline)
    return sum(cycles * value(it) for cycles, it in overlaps if cycles > 0) / (end - start)


def mean_fairness(timeline: Sequence[Step]) -> float:
    return mean(timeline, lambda it: it.fairness, timeline[0].start, timeline[-1].end)
