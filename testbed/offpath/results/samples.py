"""An experiment's raw samples, and the questions that are asked of them."""

import statistics
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from offpath.results import estimates
from offpath.results.estimates import Estimate

#: One row of `data.csv`: where in the sweep it was taken, and what was measured.
Sample = Mapping[str, Any]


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
