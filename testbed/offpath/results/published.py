"""The paper's values, drawn beside ours: marks in a panel, and a strip of ratios under a figure."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offpath.results import style
from offpath.results.claims import Claim
from offpath.results.style import Look

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LABEL = "In the paper"
STAR: dict[str, Any] = {"marker": "*", "ms": 8, "mec": "black", "mew": 0.5, "ls": "", "zorder": 5}
LEVEL: dict[str, Any] = {"lw": 0.7, "ls": (0, (8, 3)), "zorder": 4}
BAND_COLOUR = "#cdeedb"
#: Of the strip: a claim's row, and what its scale and its key take, in inches.
ROW_IN, BELOW_IN, ABOVE_IN = 0.29, 0.28, 0.36
#: Where its axes start and end, as shares of the page's width.
LEFT, RIGHT = 0.44, 0.865
TEXT_LETTERS = 58


@dataclass(frozen=True)
class Published:
    """A value that the paper's text gives for a series. One with no `x` or no `y` is a line."""

    series: str
    x: Any
    y: float | None


def mark(axes: "Axes", values: Sequence[Published], series: Mapping[str, str]) -> None:
    for value in values:
        colour = Look(list(series).index(value.series)).colour if value.series in series else "grey"
        if value.x is None and value.y is not None:
            axes.axhline(value.y, color=colour, **LEVEL)
            axes.plot(0.98, value.y, color=colour, transform=axes.get_yaxis_transform(), **STAR)
        elif value.y is None:
            axes.axvline(value.x, color=colour, **LEVEL)
            axes.plot(value.x, 0.5, color=colour, transform=axes.get_xaxis_transform(), **STAR)
        else:
            # The halo keeps it apart from a bar of its own colour.
            halo: dict[str, Any] = STAR | {"ms": 11, "mec": "white"}
            axes.plot(value.x, value.y, color="white", clip_on=False, **halo)
            axes.plot(value.x, value.y, color=colour, clip_on=False, **STAR)
    if values:
        axes.plot([], [], color="white", label=LABEL, **STAR)
        style.explain(axes, "Stars are the paper's values, from its own machines.")


def _scale(axes: "Axes", values: Sequence[float]) -> None:
    from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

    low, high = min(1, *values), max(1, *values)
    margin = max((high / low) ** 0.05, 1.01)
    axes.set(xscale="log", xlim=(low / margin, high * margin))
    subs = (1,) if high > 300 * low else (1, 3) if high > 30 * low else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=subs) if high > 5 * low else MaxNLocator(5))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.axvline(1, color="grey", lw=0.6)


def add_ratios(figure: "Figure", claims: Sequence[Claim]) -> "Figure":
    """Lengthens it by a row for each claim of a ratio, unless it is laid out by hand."""
    from matplotlib.layout_engine import ConstrainedLayoutEngine

    rows = [(claim, claim.ratio) for claim in claims if claim.ratio and claim.ratio.here.value > 0]
    layout = figure.get_layout_engine()
    if not rows or not isinstance(layout, ConstrainedLayoutEngine):
        return figure
    strip = BELOW_IN + ROW_IN * len(rows) + ABOVE_IN
    height = figure.get_figheight() + strip
    figure.set_figheight(height)
    layout.set(rect=(0, strip / height, 1, 1 - strip / height))
    axes = figure.add_axes((LEFT, BELOW_IN / height, RIGHT - LEFT, ROW_IN * len(rows) / height))
    axes.set_in_layout(False)

    key: dict[str, Any] = {}
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "parse_math": False}
    beside |= {"va": "center", "fontsize": 7, "linespacing": 1}
    ours = Look(0).colour
    for at, (claim, ratio) in enumerate(rows):
        (low, high), here, is_judged = ratio.band, ratio.here, claim.verdict != "needs-hardware"
        key["Its band"] = axes.barh(at, high - low, 0.8, low, color=BAND_COLOUR)
        axes.plot(ratio.paper, [at - 0.18] * 2, color="black", lw=0.7)
        [key[LABEL]] = axes.plot(ratio.paper, [at - 0.18] * 2, color="white", **STAR)
        axes.plot([here.low, here.high], [at + 0.18] * 2, color=ours, lw=1)
        [key["Here" if is_judged else "A stand-in"]] = axes.plot(
            here.value, at + 0.18, "o", ms=4, color=ours, mfc=ours if is_judged else "white"
        )
        text = textwrap.fill(claim.text, TEXT_LETTERS, max_lines=2, placeholder="…")
        axes.text(-0.02, at, text, ha="right", **beside)
        axes.text(1.02, at, claim.verdict, **beside)
    shown = [it for _, ratio in rows for it in (*ratio.band, ratio.here.value)]
    ends = [it for _, ratio in rows for it in (ratio.here.low, ratio.here.high)]
    # A very wide interval ends in an arrow; it would otherwise squeeze all else together.
    least, most = min(1, *shown) / 2, max(1, *shown) * 2
    _scale(axes, [*shown, *(it for it in ends if least <= it <= most)])
    for at, (_, ratio) in enumerate(rows):
        for edge, arrow, is_cut in [
            (0, "<", ratio.here.low < axes.get_xlim()[0]),
            (1, ">", ratio.here.high > axes.get_xlim()[1]),
        ]:
            if is_cut:
                on_edge: dict[str, Any] = {
                    "transform": axes.get_yaxis_transform(),
                    "clip_on": False,
                }
                axes.plot(edge, at + 0.18, arrow, ms=3, color=ours, **on_edge)
    axes.set(yticks=[], ylim=(len(rows) - 0.5, -0.5))
    axes.spines["left"].set_visible(False)
    axes.tick_params(labelsize=7)
    place: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
    axes.legend(key.values(), key, ncols=len(key), fontsize=7, handlelength=1.2, **place)
    style.explain(axes, "Below, each ratio that the paper claims is set beside the one measured.")
    return figure
