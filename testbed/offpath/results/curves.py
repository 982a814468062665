"""Figures of exact values, such as one simulated run's, in the style of `plots`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offpath.results.estimates import Estimate
from offpath.results.plots import COLOURS, DASHES, MARKERS, PAGE_WIDTH_IN, PANEL_HEIGHT_IN
from offpath.results.samples import Samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Curves:
    """A panel with a line through each series' samples."""

    title: str
    samples: Samples
    #: A name in the samples, and its label.
    x: tuple[str, str]
    y: tuple[str, str]
    log_x: bool = False
    log_y: bool = False
    markers: bool = False
    top: float | None = None


def grid(rows: Sequence[Sequence[Curves]], series: Mapping[str, str]) -> "Figure":
    from matplotlib.figure import Figure

    height = 0.3 + (PANEL_HEIGHT_IN + 0.1) * len(rows)
    figure = Figure(figsize=(PAGE_WIDTH_IN, height), layout="constrained")
    panels = figure.subplots(len(rows), len(rows[0]), squeeze=False)
    handles = {}
    for axes, panel in zip(panels.flat, (panel for row in rows for panel in row), strict=True):
        (x, x_label), (y, y_label) = panel.x, panel.y
        for index, (name, label) in enumerate(series.items()):
            if points := sorted((row[x], row[y]) for row in panel.samples.where(series=name)):
                look: dict[str, Any] = {
                    "color": COLOURS[index % len(COLOURS)],
                    "linestyle": DASHES[index % len(DASHES)],
                    "marker": MARKERS[index % len(MARKERS)] if panel.markers else "",
                }
                [handles[label]] = axes.plot(*zip(*points, strict=True), lw=1.2, ms=3.5, **look)
        axes.set(title=panel.title, xlabel=x_label, ylabel=y_label)
        if panel.log_x:
            axes.set_xscale("log")
        else:
            axes.set_xlim(left=0)
            if all(float(it).is_integer() for it in panel.samples.distinct(x)):
                axes.locator_params("x", integer=True)
        if panel.log_x and panel.markers:
            places = panel.samples.distinct(x)
            axes.set_xticks(places, map(str, places))
            axes.set_xticks([], minor=True)
        if panel.log_y:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, panel.top)
    figure.align_ylabels()
    figure.legend(
        list(handles.values()), list(handles), loc="outside upper center", ncols=len(handles)
    )
    return figure


def bars(
    values: Mapping[str, float | Estimate], label: str, marks: Mapping[str, float]
) -> "Figure":
    """Bars on a logarithmic scale, crossed by a named line for each of `marks`.

    An estimate is drawn with its interval.
    """
    from matplotlib.figure import Figure

    found = [it if isinstance(it, Estimate) else Estimate(it, it, it) for it in values.values()]
    margins = [[it.value - it.low for it in found], [it.high - it.value for it in found]]
    figure = Figure(figsize=(PAGE_WIDTH_IN, PANEL_HEIGHT_IN + 0.3), layout="constrained")
    axes = figure.subplots()
    look: dict[str, Any] = {"color": COLOURS[0], "error_kw": {"elinewidth": 0.8, "capsize": 2}}
    drawn = axes.barh(list(values), [it.value for it in found], 0.6, xerr=margins, log=True, **look)
    axes.bar_label(drawn, [f"{it.value:,.0f}" for it in found], padding=3)
    for index, (name, at) in enumerate(marks.items(), start=1):
        axes.axvline(at, label=name, color=COLOURS[index], ls=DASHES[index % len(DASHES)], lw=1)
    axes.set(xlabel=label, xlim=(1, 2 * max(*(it.high for it in found), *marks.values())))
    axes.invert_yaxis()
    axes.grid(visible=False)
    figure.legend(loc="outside upper center", ncols=len(marks))
    return figure
