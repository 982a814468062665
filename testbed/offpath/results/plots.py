"""Figures in one style: sized for a two-column page, legible in grey and to the colour-blind."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


def save(draw: Callable[[], "Figure"], stem: Path) -> None:
    """Draws a figure in the house style, as `stem.svg` and `stem.png`."""
    import matplotlib

    style: Any = {
        "font.size": 8,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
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


def _lines(axes: "Axes", samples: Samples, x: str, y: str, series: Mapping[str, str]) -> None:
    for index, (name, label) in enumerate(series.items()):
        own = samples.where(series=name)
        points = [own.where(**{x: at}).mean(y) for at in own.distinct(x)]
        axes.errorbar(
            own.distinct(x),
            [point.value for point in points],
            [point.high - point.value for point in points],
            label=label,
            color=COLOURS[index % len(COLOURS)],
            marker=MARKERS[index % len(MARKERS)],
            linestyle=DASHES[index % len(DASHES)],
            markersize=3.5,
            linewidth=1.2,
            elinewidth=0.6,
            capsize=2,
        )
    axes.set_xticks(samples.distinct(x))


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
