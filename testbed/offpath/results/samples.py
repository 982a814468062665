"""An experiment's raw samples, and the questions that are asked of them."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from offpath.results import estimates
from offpath.results.estimates import Estimate

#: One row of `data.csv`: where in the sweep it was taken, and what was measured.
Sample = Mapping[str, Any]


def jain(amounts: Sequence[float]) -> float:
    """Jain's fairness index: 1 if all are equal, down to 1/n if one has everything."""
    return sum(amounts) ** 2 / (len(amounts) * sum(it**2 for it in amounts))


class Samples:
    def __init__(self, rows: Iterable[Sample]) -> None:
        self._rows = list(rows)

    def __iter__(self) -> Iterator[Sample]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def where(self, **wanted: object) -> "Samples":
        return Samples(row for row in self if all(row[key] == it for key, it in wanted.items()))

    def distinct(self, column: str) -> list[Any]:
        return sorted({row[column] for row in self})

    def combined(
        self, column: str, how: Callable[[Sequence[float]], float], *, keeping: Sequence[str]
    ) -> "Samples":
        """One row for each repeat and each combination of `keeping`, with `how` of its `column`."""
        keys = ["repeat", *keeping]
        groups: dict[tuple[Any, ...], list[float]] = {}
        for row in self:
            groups.setdefault(tuple(row[key] for key in keys), []).append(row[column])
        return Samples(
            {**dict(zip(keys, group, strict=True)), column: how(values)}
            for group, values in groups.items()
        )

    def mean(self, column: str) -> Estimate:
        return estimates.mean([row[column] for row in self])

    def ratio(self, column: str, top: object, bottom: object, by: str = "series") -> Estimate:
        """How many times larger `column` is where `by` is `top` than where it is `bottom`.

        Each repeat gives one ratio, the geometric mean over all its points, so that the interval
        rests on independent observations and drift between repeats cancels.
        """

        def level(repeat: int, side: object) -> float:
            rows = self.where(repeat=repeat, **{by: side})
            return statistics.geometric_mean(row[column] for row in rows)

        ratios = [level(repeat, top) / level(repeat, bottom) for repeat in self.distinct("repeat")]
        return estimates.geometric_mean(ratios)
