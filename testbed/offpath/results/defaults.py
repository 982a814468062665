"""The figure and the table of an experiment that has none of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from offpath.base.errors import OffpathError
from offpath.results import Figure, plots
from offpath.results.columns import ERRORS, SERIES, Columns
from offpath.results.estimates import significant
from offpath.results.samples import Samples

#: Of the columns that our load generators give, the headline first.
LABELS = {
    "p99_ms": "99th percentile (ms)",
    "rps": "Requests a second",
    "latency_ms": "Mean latency (ms)",
    "p50_ms": "Median latency (ms)",
    "clients": "Clients",
    "rate": "Offered (requests/s)",
}
MOST_PANELS, MOST_ROWS = 3, 200
#: A range that is wider than this factor gets a logarithmic scale.
WIDE_X, WIDE_Y = 4, 30


def _places(samples: Samples, axes: Sequence[str]) -> int:
    return len({tuple(row.get(it) for it in axes) for row in samples})


class View:
    """The first axis that varies is x, and the others name the lines.

    Text that tells no further samples apart is a remark, which only the table shows.
    """

    def __init__(self, samples: Samples, columns: Columns, labels: Mapping[str, str]) -> None:
        """`labels` are the experiment's own, in its order."""
        self._labels = {**LABELS, **labels}
        order = [*labels, *LABELS, *columns.axes, *columns.measures]
        measures = [it for it in columns.measures if it != ERRORS or it in labels]
        self._measures = sorted(measures or columns.measures, key=order.index)[:MOST_PANELS]
        varying = [it for it in columns.axes if len({row.get(it) for row in samples}) > 1]
        is_number = {
            it: all(isinstance(row.get(it), int | float) for row in samples) for it in varying
        }
        self._axes = sorted(
            varying, key=lambda it: (not is_number[it], it == SERIES or "." in it, order.index(it))
        )
        self._drawn = list(self._axes)
        for remark in [it for it in reversed(varying) if not is_number[it] and it != SERIES]:
            others = [it for it in self._drawn if it != remark]
            if _places(samples, others) == _places(samples, self._drawn):
                self._drawn = others
        self._x = (
            self._drawn[0]
            if self._drawn and (len(self._drawn) > 1 or is_number[self._drawn[0]])
            else None
        )
        self._is_line = bool(self._x and is_number[self._x])
        self._samples = samples

    def _label(self, column: str) -> tuple[str, str]:
        return column, self._labels.get(column, column)

    def _line(self, row: Mapping[str, Any]) -> str:
        own = [it for it in self._drawn if it != self._x]
        words = (row[it] if isinstance(row[it], str) else f"{it} {row[it]}" for it in own)
        return ", ".join(words) or "measured"

    def _having(self, measure: str) -> Samples:
        return Samples(it for it in self._samples if isinstance(it.get(measure), int | float))

    def _panel(self, measure: str) -> Any:
        x = self._x or "all"
        rows = Samples(
            {"all": "", **it, SERIES: self._line(it), "x": it.get(x, "")}
            for it in self._having(measure)
        )
        is_log = {
            it: 0 < (WIDE_Y if it == measure else WIDE_X) * min(own := rows.distinct(it)) < max(own)
            for it in [measure, *[x] * self._is_line]
        }
        if self._is_line:
            return plots.Panel(
                "",
                rows,
                self._label(x),
                self._label(measure),
                "sweep" if is_log[x] else "linear",
                is_log[measure],
            )
        groups = "x", {it: str(it) for it in sorted({it["x"] for it in rows}, key=str)}
        return plots.Bars("", rows, groups, self._label(measure), log_y=is_log[measure])

    def plot(self) -> Figure:
        if not self._measures:
            raise OffpathError("the samples have no number to draw; yield some, as in {'rps': 1}")
        lines = {it: it for it in sorted(set(map(self._line, self._samples)))}
        panels = [self._panel(it) for it in self._measures if self._having(it)]
        return (plots.panel_grid if self._is_line else plots.bar_grid)([panels], lines)

    def table(self) -> dict[str, Any]:
        def mean(own: Samples, measure: str) -> str:
            rows = Samples(it for it in own if isinstance(it.get(measure), int | float))
            if len({it["repeat"] for it in rows}) < 2:
                return significant(rows.by_repeat(measure)[0]) if rows else ""
            return rows.mean(measure).describe()

        def place(own: Samples) -> list[Any]:
            return [next(iter(own))[it] for it in self._axes]

        points = sorted(
            self._samples.split(*self._axes),
            key=lambda it: [(isinstance(at, str), at or 0) for at in place(it)],
        )
        rows = [
            [*map(str, place(own)), *(mean(own, it) for it in self._measures)] for own in points
        ]
        header = [self._label(it)[1] for it in [*self._axes, *self._measures]]
        return {
            "caption": "Means over the repeats, with 95% intervals",
            "header": header,
            "rows": rows[:MOST_ROWS],
        }
