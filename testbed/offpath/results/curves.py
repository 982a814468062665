"""Figures of exact values, such as one simulated run's, in the style of `plots`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from offpath.results import Figure, estimates, published, style
from offpath.results.estimates import Estimate
from offpath.results.published import Published
from offpath.results.samples import Samples
from offpath.results.style import Look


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
    paper: Sequence[Published] = ()


def grid(rows: Sequence[Sequence[Curves]], series: Mapping[str, str]) -> Figure:
    figure, panels = style.grid(len(rows), len(rows[0]))
    for axes, panel in zip(panels.flat, (panel for row in rows for panel in row), strict=True):
        (x, x_label), (y, y_label) = panel.x, panel.y
        for index, (name, label) in enumerate(series.items()):
            if points := sorted((row[x], row[y]) for row in panel.samples.where(series=name)):
                look = Look(index).line(panel.markers)
                axes.plot(*zip(*points, strict=True), label=label, **look)
        style.explain(axes, "Lines are single values, with no interval.")
        published.mark(axes, panel.paper, series)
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
    return style.finish(figure, list(series.values()))


def bars(
    values: Mapping[str, float | Estimate],
    label: str,
    marks: Mapping[str, float],
    paper: Mapping[str, float] = {},
) -> Figure:
    """Bars on a logarithmic scale, crossed by a named line for each of `marks`.

    An estimate is drawn with its interval. `paper` has the paper's values for some of `values`.
    """
    found = [it if isinstance(it, Estimate) else estimates.exact(it) for it in values.values()]
    margins = [[it.value - it.low for it in found], [it.high - it.value for it in found]]
    figure, [[axes]] = style.grid(1, 1)
    look: dict[str, Any] = {"color": Look(0).colour, "error_kw": {"elinewidth": 0.8, "capsize": 2}}
    drawn = axes.barh(list(values), [it.value for it in found], 0.5, xerr=margins, log=True, **look)
    axes.bar_label(drawn, [f"{it.value:,.0f}" for it in found], padding=3)
    if any(it.low < it.high for it in found):
        style.explain(axes, "Bars are means over the repeats, with 95% confidence intervals.")
    for index, (name, at) in enumerate(marks.items(), start=1):
        axes.axvline(at, label=name, **Look(index).line())
    stated = [Published("", it, list(values).index(name) - 0.35) for name, it in paper.items()]
    published.mark(axes, stated, {"": ""})
    highest = max(*(it.high for it in found), *marks.values(), *paper.values())
    axes.set(xlabel=label, xlim=(1, 2 * highest))
    axes.invert_yaxis()
    axes.grid(visible=False)
    return style.finish(figure)
