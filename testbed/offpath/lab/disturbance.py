"""Measures what else uses the CPUs while an experiment does."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from offpath.results import interference
from offpath.results.interference import Interference
from offpath.targets import Target

#: Linux counts in ticks, so less than this may be rounding.
LEAST_S = 0.1


class Watch:
    def __init__(self) -> None:
        self._seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._sessions = 0

    @contextmanager
    def over(self, target: Target) -> Iterator[None]:
        """Adds this block's time, unless blocks within it add theirs.

        On an inventory, one session takes another's processes for strangers.
        """
        before, sessions = target.cpu_use(), self._sessions
        yield
        if self._sessions > sessions:
            return
        self._sessions += 1
        for machine, after in target.cpu_use().items():
            spent = {key: it - before[machine][key] for key, it in after.items()}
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
