"""Measures what else uses the CPUs while an experiment does."""

import time
from collections import defaultdict
from collections.abc import Generator, Iterable
from typing import TypeVar

from offpath.results import interference
from offpath.results.interference import Interference
from offpath.targets import Target

#: Linux counts in ticks, so less than this may be rounding.
LEAST_S = 0.1
#: A reading takes milliseconds, so samples that come in a burst share one.
READING_S = 0.25

T = TypeVar("T")


class Watch:
    def __init__(self) -> None:
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._sessions = 0

    def over(self, target: Target, samples: Iterable[T]) -> Generator[T, None, None]:
        """Passes `samples` on, and adds the time until the last, unless parts of it add their own.

        What follows the last is left out: processes that are ended then may be orphaned, and their
        time would pass for a stranger's. So would those of a further session on an inventory.
        """
        before = after = target.cpu_use()
        sessions, next_reading = self._sessions, 0.0
        for sample in samples:
            if self._sessions == sessions and time.monotonic() >= next_reading:
                after, next_reading = target.cpu_use(), time.monotonic() + READING_S
            yield sample
        if self._sessions == sessions and after is not before:
            self._sessions += 1
            for machine in after:
                self._add(
                    machine, {key: it - before[machine][key] for key, it in after[machine].items()}
                )

    def _add(self, machine: str, spent: dict[str, float]) -> None:
        # From inside a container the others cannot be seen, but the machine's total can.
        spent["others"] = max(0, spent["others"], spent["user_mode"] - spent["own"])
        for key, seconds in spent.items():
            self._seconds[machine][key] += seconds

    def shares(self) -> Interference:
        return {
            machine: {key: round(spent[key] / spent["capacity"], 4) for key in ("others", "steal")}
            for machine, spent in self._seconds.items()
        }

    def is_disturbed(self) -> bool:
        return any(
            spent["others"] + spent["steal"] > max(interference.MOST * spent["capacity"], LEAST_S)
            for spent in self._seconds.values()
        )
