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

    def by_repeat(
        self, column: str, how: Callable[[Sequence[float]], float] = statistics.fmean
    ) -> list[float]:
        """One value for each repeat. Rows of one repeat are not independent of each other."""
        return [row[column] for row in self.combined(column, how, keeping=[])]

    def mean(self, column: str) -> Estimate:
        return estimates.mean(self.by_repeat(column))

    def geometric_mean(self, column: str) -> Estimate:
        return estimates.geometric_mean(self.by_repeat(column, statistics.geometric_mean))

    def ratios(self, column: str, top: object, bottom: object, by: str = "series") -> list[float]:
        """How many times larger `column` is where `by` is `top` than where it is `bottom`.

        Each repeat gives one ratio, the geometric mean over all its points, so that an interval
        rests on independent observations and drift between repeats cancels.
        """

        def level(repeat: int, side: object) -> float:
            rows = self.where(repeat=repeat, **{by: side})
            return statistics.geometric_mean(row[column] for row in rows)

        return [level(repeat, top) / level(repeat, bottom) for repeat in self.distinct("repeat")]

    def ratio(self, column: str, top: object, bottom: object, by: str = "series") -> Estimate:
        return estimates.geometric_mean(self.ratios(column, top, bottom, by))

    def split(self, *axes: str) -> list["Samples"]:
        """The samples of each combination of `axes` that there is."""
        groups: dict[tuple[Any, ...], list[Sample]] = {}
        for row in self:
            groups.setdefault(tuple(row[axis] for axis in axes), []).append(row)
        return [Samples(rows) for rows in groups.values()]

    def extreme_ratio(
        self,
        pick: Callable[[Iterable[float]], float],
        column: str,
        top: object,
        bottom: object,
        *,
        over: Sequence[str],
        by: str = "series",
    ) -> Estimate:
        """The `max` or `min` of `ratio` over the points of those axes, for a paper's "up to"."""
        points = [it.ratios(column, top, bottom, by) for it in self.split(*over)]
        return estimates.extreme(pick, points)


def titles(samples: Samples, column: str, known: Mapping[str, str]) -> dict[str, str]:
    """A label for each value that the column has: the `known` in their order, then a user's own."""
    found = samples.distinct(column)
    return {it: known.get(it, it) for it in [*known, *found] if it in found}
