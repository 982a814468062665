"""Figures in one style: sized for a two-column page, legible in grey and to the colour-blind."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from offpath.results import estimates
from offpath.results.estimates import Estimate
from offpath.results.samples import Samples

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAGE_WIDTH_IN = 7.2
PANEL_HEIGHT_IN = 1.85
#: Okabe and Ito's palette.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "osD^vPX"
DASHES = ["-", "--", "-.", ":"]
HATCHES = ["", "////", "....", "\\\\\\\\", "xxxx"]
#: As many as fit a legend of one line.
LEGEND_LETTERS = 85


def save(draw: Callable[[], "Figure"], stem: Path) -> None:
    """Draws a figure in the house style, as `stem.svg` and `stem.png`."""
    import matplotlib

    style: Any = {
        "font.size": 8,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "axes.grid": True,
        "axes.grid.axis": "y",
        "grid.color": "#e2e2e2",
        "legend.frameon": False,
        "svg.hashsalt": "offpath",
    }
    with matplotlib.rc_context(style):
        figure = draw()
        figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None, "Creator": None})
        figure.savefig(stem.with_suffix(".png"), dpi=200, metadata={"Software": None})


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
    average = estimates.geometric_mean if is_log else estimates.mean
    for index, (name, label) in enumerate(series.items()):
        own = samples.where(series=name)
        if not own:
            continue
        places = own.distinct(x)
        points = [average([row[y] for row in own.where(**{x: at})]) for at in places]
        values = [point.value for point in points]
        colour, dash = COLOURS[index % len(COLOURS)], DASHES[index % len(DASHES)]
        line: dict[str, Any] = {"label": label, "color": colour, "linestyle": dash, "lw": 1.2}
        if is_dense:
            axes.plot(places, values, **line)
            lows, highs = [it.low for it in points], [it.high for it in points]
            # With two repeats the band is 25 standard errors wide, and hides every line.
            if len(own.distinct("repeat")) > 2:
                axes.fill_between(places, lows, highs, color=colour, alpha=0.13, linewidth=0)
        else:
            margins = [[it.value - it.low for it in points], [it.high - it.value for it in points]]
            line |= {"marker": MARKERS[index % len(MARKERS)], "markersize": 3.5}
            axes.errorbar(places, values, margins, elinewidth=0.6, capsize=2, **line)
    if not is_dense:
        axes.set_xticks(samples.distinct(x))


def _stack(axes: "Axes", samples: Samples, x: str, y: str, series: Mapping[str, str]) -> None:
    places, layers, colours = samples.distinct(x), [], []
    for index, name in enumerate(series):
        if own := samples.where(series=name):
            layers.append([own.where(**{x: at}).mean(y).value for at in places])
            colours.append(COLOURS[index % len(COLOURS)])
    axes.stackplot(places, layers, colors=colours, edgecolor="white", linewidth=0.4)
    axes.margins(y=0)


def line_grid(
    samples: Samples,
    *,
    x: tuple[str, str],
    rows: Mapping[str, str],
    columns: tuple[str, Mapping[str, str]],
    series: Mapping[str, str],
) -> "Figure":
    """A row of panels for each measure and a column for each value of one axis of the sweep.

    `x`, `rows`, `series` and the second half of `columns` pair a name in the samples with its
    label. Points are means, and bars 95% confidence intervals.
    """
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    facet, titles = columns
    figure = Figure(
        figsize=(PAGE_WIDTH_IN, 0.5 + PANEL_HEIGHT_IN * len(rows)), layout="constrained"
    )
    grid = figure.subplots(len(rows), len(titles), sharex=True, sharey="row", squeeze=False)
    for panels, (y, label) in zip(grid, rows.items(), strict=True):
        for axes, value in zip(panels, titles, strict=True):
            _lines(axes, samples.where(**{facet: value}), x[0], y, series)
        panels[0].set_ylabel(label)
        panels[0].set_ylim(bottom=0)
        if panels[0].get_ylim()[1] > 1000:
            panels[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    for top, bottom, title in zip(grid[0], grid[-1], titles.values(), strict=True):
        top.set_title(title)
        bottom.set_xlabel(x[1])
    figure.align_ylabels()
    figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


@dataclass(frozen=True)
class Panel:
    title: str
    samples: Samples
    #: A name in the samples, and its label.
    x: tuple[str, str]
    y: tuple[str, str]
    #: `sweep` has a tick at each x, spaced by powers. `time` has bands in place of bars.
    #: `stack` piles the series' means up over time.
    kind: Literal["sweep", "time", "stack"] = "sweep"
    #: Points are then geometric means.
    log_y: bool = False


def _draw(axes: "Axes", panel: Panel, series: Mapping[str, str]) -> None:
    from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

    (x, x_label), (y, y_label) = panel.x, panel.y
    if panel.kind == "sweep":
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda at, _: f"{at / 1024:g}K" if at % 1024 == 0 else f"{at:g}")
        )
    else:
        axes.set_xlim(0, max(panel.samples.distinct(x)))
    if panel.kind == "stack":
        _stack(axes, panel.samples, x, y, series)
    else:
        _lines(axes, panel.samples, x, y, series, is_log=panel.log_y, is_dense=panel.kind == "time")
    axes.set(title=panel.title, xlabel=x_label, ylabel=y_label)
    if panel.log_y:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        subs = (1, 3) if high > 30 * low else (1, 2, 5) if high > 6 * low else (1, 1.5, 2, 3, 5, 7)
        axes.yaxis.set_major_locator(LogLocator(subs=subs))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        # The interval of a few repeats can be wide enough to flatten every line.
        highest = max(row[y] for row in panel.samples)
        axes.set_ylim(0, min(axes.get_ylim()[1], 1.25 * highest))
    is_large = axes.get_ylim()[1] >= 10_000
    axes.yaxis.set_major_formatter(EngFormatter(sep="") if is_large else "{x:,g}")


def _finish(figure: "Figure", grid: Any) -> "Figure":
    """Gives it one legend for all its panels."""
    handles: dict[str, Any] = {}
    for axes in grid.flat:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    figure.align_ylabels()
    is_long = sum(map(len, handles)) > LEGEND_LETTERS
    columns = math.ceil(len(handles) / 2) if is_long else len(handles)
    figure.legend(list(handles.values()), list(handles), loc="outside upper center", ncols=columns)
    return figure


def _new_grid(rows: Sequence[Sequence[object]]) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure

    height = 0.3 + (PANEL_HEIGHT_IN + 0.3) * len(rows)
    figure = Figure(figsize=(PAGE_WIDTH_IN, height), layout="constrained")
    return figure, figure.subplots(len(rows), len(rows[0]), squeeze=False)


def panel_grid(
    rows: Sequence[Sequence[Panel]], series: Mapping[str, str], share_y: bool = False
) -> "Figure":
    """Panels with axes of their own and one legend. Bars and bands are 95% confidence intervals."""
    figure, grid = _new_grid(rows)
    for axes, panel in zip(grid.flat, (panel for row in rows for panel in row), strict=True):
        _draw(axes, panel, series)
    for row in grid if share_y else []:
        top = max(axes.get_ylim()[1] for axes in row)
        for axes in row:
            axes.set_ylim(top=top)
    return _finish(figure, grid)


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


def _decades(values: Sequence[float]) -> tuple[float, float]:
    """Limits for a logarithmic axis, with room beside the least value."""
    return 10 ** math.floor(math.log10(min(values) / 1.5)), 10 ** math.ceil(math.log10(max(values)))


def _bars(axes: "Axes", panel: Bars, series: Mapping[str, str]) -> None:
    (column, labels), (y, y_label) = panel.groups, panel.y
    groups = [it for it in labels if panel.samples.where(**{column: it})]
    present = [it for it in series if panel.samples.where(series=it)]
    width, floors = 0.8 / (1 if panel.is_stacked else len(present)), [0.0] * len(groups)
    average = estimates.geometric_mean if panel.log_y else estimates.mean
    for slot, name in enumerate(present):
        index, own = list(series).index(name), panel.samples.where(series=name)
        repeats = [[row[y] for row in own.where(**{column: it})] for it in groups]
        means = [average(it) if len(it) > 1 else Estimate(*it * 3) for it in repeats]
        heights = [max(it.value, 0) for it in means]
        look: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "label": series[name]}
        look |= {"hatch": HATCHES[index % len(HATCHES)], "edgecolor": "white", "linewidth": 0}
        if panel.is_stacked:
            axes.bar(range(len(groups)), heights, width, floors, **look)
            floors = [floor + height for floor, height in zip(floors, heights, strict=True)]
        else:
            places = [at + (slot - (len(present) - 1) / 2) * width for at in range(len(groups))]
            margins = [[it.value - it.low for it in means], [it.high - it.value for it in means]]
            axes.bar(places, heights, width, yerr=margins, error_kw={"elinewidth": 0.6}, **look)
    axes.set_xticks(range(len(groups)), [labels[it] for it in groups])
    highest = max(*floors, *(row[y] for row in panel.samples))
    axes.set(title=panel.title, ylabel=y_label)
    if panel.log_y:
        axes.set_yscale("log")
        axes.set_ylim(_decades([row[y] for row in panel.samples]))
    else:
        axes.set_ylim(0, min(axes.get_ylim()[1], 1.25 * highest))


def bar_grid(rows: Sequence[Sequence[Bars]], series: Mapping[str, str]) -> "Figure":
    """Like `panel_grid`, with a bar for each series' mean in each group."""
    figure, grid = _new_grid(rows)
    for axes, panel in zip(grid.flat, (panel for row in rows for panel in row), strict=True):
        _bars(axes, panel, series)
    return _finish(figure, grid)


@dataclass(frozen=True)
class Distribution:
    title: str
    #: Each has the value of `x` at its `percentile`.
    samples: Samples
    #: A name in the samples, and its label.
    x: tuple[str, str]


def _distribution(axes: "Axes", panel: Distribution, series: Mapping[str, str]) -> None:
    x, label = panel.x
    for index, name in enumerate(series):
        if own := panel.samples.where(series=name):
            ranks = own.distinct("percentile")
            repeats = [[row[x] for row in own.where(percentile=it)] for it in ranks]
            values = [estimates.geometric_mean(it).value for it in repeats]
            look: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)], "label": series[name]}
            look |= {"linestyle": DASHES[index % len(DASHES)], "lw": 1.2}
            axes.plot(values, [it / 100 for it in ranks], **look)
    axes.set(title=panel.title, xlabel=label, xscale="log", ylim=(0, 1.02))
    axes.set_xlim(_decades([row[x] for row in panel.samples]))


def distribution_row(panels: Sequence[Distribution], series: Mapping[str, str]) -> "Figure":
    """Cumulative distributions. Each percentile is the geometric mean of its repeats."""
    figure, grid = _new_grid([panels])
    for axes, panel in zip(grid.flat, panels, strict=True):
        _distribution(axes, panel, series)
    grid[0][0].set_ylabel("Share of requests")
    return _finish(figure, grid)
