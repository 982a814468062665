"""Figures of repeated samples: lines, bars and distributions."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from offpath.results import estimates, published, style
from offpath.results.estimates import Estimate
from offpath.results.published import Published
from offpath.results.samples import Samples
from offpath.results.style import Look

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = [
    "Bars",
    "Distribution",
    "Panel",
    "Published",
    "bar_grid",
    "distribution_row",
    "line_grid",
    "panel_grid",
]


def _averages(
    axes: "Axes", points: Sequence[Samples], y: str, is_log: bool, marks: str, spread: str | None
) -> list[Estimate]:
    """Of each point's repeats. They are to be drawn as `marks`, and their intervals as `spread`."""
    repeats = [
        it.by_repeat(y, statistics.geometric_mean if is_log else statistics.fmean) for it in points
    ]
    average = estimates.geometric_mean if is_log else estimates.mean
    found = [average(it) if len(set(it)) > 1 else estimates.exact(it[0]) for it in repeats]
    if max(map(len, repeats)) == 1:
        style.explain(axes, f"{marks} are single values, with no interval.")
        return found
    means = "on a logarithmic scale are geometric means" if is_log else "are means"
    style.explain(axes, f"{marks} {means} over the repeats.")
    if spread and any(it.low < it.high for it in found):
        style.explain(axes, f"{spread} are 95% confidence intervals, cut off at a panel's edge.")
    return found


def _margins(points: Sequence[Estimate]) -> list[list[float]]:
    return [[it.value - it.low for it in points], [it.high - it.value for it in points]]


def _lines(
    axes: "Axes",
    samples: Samples,
    x: str,
    y: str,
    series: Mapping[str, str],
    *,
    is_log: bool = False,
    is_dense: bool = False,
) -> None:
    """A series that has no samples is left out, and the others keep their looks."""
    for index, (name, label) in enumerate(series.items()):
        own, look = samples.where(series=name), Look(index)
        if not own:
            continue
        places = own.distinct(x)
        points = [own.where(**{x: at}) for at in places]
        if is_dense:
            # With two repeats the band is 25 standard errors wide, and hides every line.
            has_band = len(own.distinct("repeat")) > 2
            found = _averages(axes, points, y, is_log, "Lines", "Bands" if has_band else None)
            axes.plot(places, [it.value for it in found], label=label, **look.line())
            if has_band:
                lows, highs = [it.low for it in found], [it.high for it in found]
                axes.fill_between(places, lows, highs, color=look.colour, alpha=0.13, linewidth=0)
        else:
            found = _averages(axes, points, y, is_log, "Points", "Whiskers")
            values, line = [it.value for it in found], look.line(markers=True)
            axes.plot(places, values, label=label, **line)
            axes.errorbar(
                places,
                values,
                _margins(found),
                fmt="none",
                color=look.colour,
                elinewidth=0.6,
                capsize=2 * any(it.low < it.high for it in found),
            )
    if not is_dense:
        axes.set_xticks(samples.distinct(x))


def _stack(axes: "Axes", samples: Samples, x: str, y: str, series: Mapping[str, str]) -> None:
    places = samples.distinct(x)
    floors = [0.0] * len(places)
    for index, (name, label) in enumerate(series.items()):
        if own := samples.where(series=name):
            points = [own.where(**{x: at}) for at in places]
            found = _averages(axes, points, y, False, "Layers", None)
            tops = [floor + it.value for floor, it in zip(floors, found, strict=True)]
            axes.fill_between(places, floors, tops, label=label, **Look(index).area())
            floors = tops
    axes.margins(y=0)


def _scale_y(
    axes: "Axes", values: Iterable[float], paper: Sequence[Published], is_log: bool
) -> None:
    """To fit these and the paper's. A few repeats' interval could flatten every line."""
    from matplotlib.ticker import LogLocator, NullLocator

    shown = [*values, *(it.y for it in paper if it.y is not None)]
    if is_log:
        axes.set_yscale("log")
        low, high = min(shown) / 1.5, max(shown) * 1.5
        axes.set_ylim(low, high)
        steps = {1000: (1,), 30: (1, 3), 6: (1, 2, 5), 0: (1, 1.5, 2, 3, 5, 7)}
        subs = next(it for span, it in steps.items() if high > span * low)
        axes.yaxis.set_major_locator(LogLocator(subs=subs, numticks=12))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.set_ylim(0, min(axes.get_ylim()[1], 1.25 * max(shown)) or 1)
    _label_y(axes)


def _label_y(axes: "Axes") -> None:
    from matplotlib.ticker import EngFormatter

    low, high = axes.get_ylim()
    # It would write 0.5 as 500m.
    is_large = high >= 10_000 and not 0 < low < 1
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_large else "{x:,g}")


def line_grid(
    samples: Samples,
    *,
    x: tuple[str, str],
    rows: Mapping[str, str],
    columns: tuple[str, Mapping[str, str]],
    series: Mapping[str, str],
    paper: Mapping[tuple[str, str], Sequence[Published]] = {},
) -> "Figure":
    """A row of panels for each measure and a column for each value of one axis of the sweep.

    `x`, `rows`, `series` and the second half of `columns` pair a name in the samples with its
    label. `paper` goes by a panel's measure and value.
    """
    facet, titles = columns
    figure, grid = style.grid(len(rows), len(titles), sharex=True, sharey="row")
    for panels, (y, label) in zip(grid, rows.items(), strict=True):
        for axes, value in zip(panels, titles, strict=True):
            _lines(axes, samples.where(**{facet: value}), x[0], y, series)
            published.mark(axes, paper.get((y, value), ()), series)
        panels[0].set_ylabel(label)
        stated = [it for value in titles for it in paper.get((y, value), ())]
        _scale_y(panels[0], (row[y] for row in samples if row["series"] in series), stated, False)
    for top, bottom, title in zip(grid[0], grid[-1], titles.values(), strict=True):
        top.set_title(title)
        bottom.set_xlabel(x[1])
    return style.finish(figure, list(series.values()))


@dataclass(frozen=True)
class Panel:
    title: str
    samples: Samples
    #: A name in the samples, and its label.
    x: tuple[str, str]
    y: tuple[str, str]
    #: `sweep` has a tick at each x, spaced by powers, and `linear` one at each x, to scale. `time`
    #: has bands in place of whiskers. `stack` piles the series' means up over time.
    kind: Literal["sweep", "linear", "time", "stack"] = "sweep"
    #: Points are then geometric means.
    log_y: bool = False
    paper: Sequence[Published] = ()


def _draw(axes: "Axes", panel: Panel, series: Mapping[str, str]) -> None:
    from matplotlib.ticker import FuncFormatter, NullLocator

    (x, x_label), (y, y_label) = panel.x, panel.y
    if panel.kind == "sweep":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda at, _: f"{at / 1024:g}K" if at % 1024 == 0 else f"{at:g}")
        )
    elif panel.kind != "linear":
        axes.set_xlim(0, max(panel.samples.distinct(x)))
    drawn = Samples(row for row in panel.samples if row["series"] in series)
    if panel.kind == "stack":
        _stack(axes, panel.samples, x, y, series)
        drawn = drawn.combined(y, sum, keeping=[x])
    else:
        _lines(axes, panel.samples, x, y, series, is_log=panel.log_y, is_dense=panel.kind == "time")
    published.mark(axes, panel.paper, series)
    axes.set(title=panel.title, xlabel=x_label, ylabel=y_label)
    _scale_y(axes, (row[y] for row in drawn), panel.paper, panel.log_y)


def panel_grid(
    rows: Sequence[Sequence[Panel]], series: Mapping[str, str], share_y: bool = False
) -> "Figure":
    """Panels with axes of their own and one legend."""
    figure, grid = style.grid(len(rows), len(rows[0]))
    for axes, panel in zip(grid.flat, (panel for row in rows for panel in row), strict=True):
        _draw(axes, panel, series)
    for row in grid if share_y else []:
        bottoms, tops = zip(*(axes.get_ylim() for axes in row), strict=True)
        for axes in row:
            axes.set_ylim(min(bottoms), max(tops))
            _label_y(axes)
    return style.finish(figure, list(series.values()))


@dataclass(frozen=True)
class Bars:
    title: str
    samples: Samples
    #: The name in the samples that gives a bar's group, and the label of each of its values.
    groups: tuple[str, Mapping[Any, str]]
    #: A name in the samples, and its label.
    y: tuple[str, str]
    #: Whether a group's series are piled up, with no intervals, or stand side by side.
    is_stacked: bool = False
    #: Bars are then geometric means.
    log_y: bool = False
    #: Each one's `x` is its group.
    paper: Sequence[Published] = ()


def _decades(values: Sequence[float]) -> tuple[float, float]:
    """Limits for a logarithmic axis, with room beside the least value."""
    return 10 ** math.floor(math.log10(min(values) / 1.5)), 10 ** math.ceil(math.log10(max(values)))


def _bars(axes: "Axes", panel: Bars, series: Mapping[str, str]) -> None:
    (column, labels), (y, y_label) = panel.groups, panel.y
    groups = [it for it in labels if panel.samples.where(**{column: it})]
    present = [it for it in series if panel.samples.where(series=it)]
    width = 0.8 / (1 if panel.is_stacked else len(present))
    floors = dict.fromkeys(groups, 0.0)
    shown: list[float] = []

    def place(name: str, group: Any) -> float:
        is_centred = panel.is_stacked or name not in present
        slot = 0 if is_centred else present.index(name) - (len(present) - 1) / 2
        return groups.index(group) + slot * width

    for name in present:
        own = panel.samples.where(series=name)
        points = {it: rows for it in groups if (rows := own.where(**{column: it}))}
        spread = None if panel.is_stacked else "Whiskers"
        found = _averages(axes, list(points.values()), y, panel.log_y, "Bars", spread)
        places, heights = [place(name, it) for it in points], [max(it.value, 0) for it in found]
        look: dict[str, Any] = Look(list(series).index(name)).area() | {"label": series[name]}
        if panel.is_stacked:
            axes.bar(places, heights, width, [floors[it] for it in points], **look)
            floors |= {it: floors[it] + up for it, up in zip(points, heights, strict=True)}
            shown += floors.values()
        else:
            axes.bar(places, heights, width, yerr=_margins(found), error_kw={"lw": 0.6}, **look)
            shown += [row[y] for row in own]
    paper = [it for it in panel.paper if it.x is None or it.x in groups]
    placed = [it if it.x is None else replace(it, x=place(it.series, it.x)) for it in paper]
    published.mark(axes, placed, series)
    axes.set_xticks(range(len(groups)), [labels[it] for it in groups])
    axes.set(title=panel.title, ylabel=y_label)
    # On a logarithmic scale the least bar needs some height too.
    _scale_y(axes, [*shown, min(shown) / 1.5], paper, panel.log_y)


def bar_grid(rows: Sequence[Sequence[Bars]], series: Mapping[str, str]) -> "Figure":
    """Like `panel_grid`, with a bar for each series' mean in each group."""
    figure, grid = style.grid(len(rows), len(rows[0]))
    for axes, panel in zip(grid.flat, (panel for row in rows for panel in row), strict=True):
        _bars(axes, panel, series)
    return style.finish(figure, list(series.values()))


@dataclass(frozen=True)
class Distribution:
    title: str
    #: Each has the value of `x` at its `percentile`.
    samples: Samples
    #: A name in the samples, and its label.
    x: tuple[str, str]
    #: Each one's `y` is its percentile.
    paper: Sequence[Published] = ()


def _distribution(axes: "Axes", panel: Distribution, series: Mapping[str, str]) -> None:
    x, label = panel.x
    for index, name in enumerate(series):
        if own := panel.samples.where(series=name):
            ranks = own.distinct("percentile")
            points = [own.where(percentile=it) for it in ranks]
            values = [it.value for it in _averages(axes, points, x, True, "Percentiles", None)]
            axes.plot(values, [it / 100 for it in ranks], label=series[name], **Look(index).line())
    shares = [it if it.y is None else replace(it, y=it.y / 100) for it in panel.paper]
    published.mark(axes, shares, series)
    axes.set(title=panel.title, xlabel=label, xscale="log", ylim=(0, 1.02))
    axes.set_xlim(_decades([*(row[x] for row in panel.samples), *(it.x for it in panel.paper)]))


def distribution_row(panels: Sequence[Distribution], series: Mapping[str, str]) -> "Figure":
    """Cumulative distributions."""
    figure, grid = style.grid(1, len(panels))
    for axes, panel in zip(grid.flat, panels, strict=True):
        _distribution(axes, panel, series)
    grid[0][0].set_ylabel("Share of requests")
    return style.finish(figure, list(series.values()))
