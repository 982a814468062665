"""One style for figures: sized for a two-column page, clear in grey and to the colour-blind."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PAGE_WIDTH_IN = 7.2
PANEL_HEIGHT_IN = 1.85
#: Okabe and Ito's palette without its yellow, and then some of Tol's muted one.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
COLOURS += ["#882255", "#999933", "#332288", "#888888"]
#: These lists have other lengths, so series differ even once the colours run out.
MARKERS = "osD^vPX<>p"
DASHES = ["-", "--", "-.", ":", (0, (6, 1.5)), (0, (3, 1, 1, 1, 1, 1)), (0, (2, 2))]
HATCHES = ["", "////", "....", "\\\\\\\\", "xxxx", "----", "||||", "++++", "oo"]
#: As many as fit a legend of one line, counting a handle as `HANDLE_LETTERS`.
LEGEND_LETTERS, HANDLE_LETTERS = 122, 9

#: What each format is saved with, so that the same samples give the same bytes.
FORMATS: dict[str, dict[str, Any]] = {
    "svg": {"metadata": {"Date": None, "Creator": None}},
    "png": {"metadata": {"Software": None}, "dpi": 200},
    "pdf": {"metadata": {"CreationDate": None, "Creator": None, "Producer": None}},
}
_SETTINGS: Any = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e2e2e2",
    "legend.frameon": False,
    "legend.handlelength": 2.8,
    "svg.hashsalt": "offpath",
    # Publishers refuse the default, Type 3 fonts.
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Look:
    """Of the series at `index` in a figure's legend."""

    index: int

    @property
    def colour(self) -> str:
        return COLOURS[self.index % len(COLOURS)]

    def line(self, markers: bool = False) -> dict[str, Any]:
        dash, marker = DASHES[self.index % len(DASHES)], MARKERS[self.index % len(MARKERS)]
        return {"color": self.colour, "ls": dash, "lw": 1.2, "marker": marker * markers, "ms": 3.5}

    def area(self) -> dict[str, Any]:
        hatch = HATCHES[self.index % len(HATCHES)]
        return {"facecolor": self.colour, "hatch": hatch, "edgecolor": "white", "linewidth": 0}


def explain(axes: "Axes", sentence: str) -> None:
    """Whatever draws something says what it is, and so a caption cannot drift from its figure."""
    if sentence not in (caption := str(axes.figure.get_label())):
        axes.figure.set_label(f"{caption} {sentence}".strip())


def grid(rows: int, columns: int, **sharing: Any) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure

    height = 0.3 + (PANEL_HEIGHT_IN + (0.05 if sharing else 0.3)) * rows
    figure = Figure(figsize=(PAGE_WIDTH_IN, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def _legend_columns(labels: Sequence[str]) -> int:
    for lines in range(1, len(labels)):
        columns = [labels[at : at + lines] for at in range(0, len(labels), lines)]
        if sum(max(map(len, it)) + HANDLE_LETTERS for it in columns) <= LEGEND_LETTERS:
            return len(columns)
    return 1


def finish(figure: "Figure", order: Sequence[str] = ()) -> "Figure":
    """Gives it one legend for all its panels, which starts with the labels in `order`."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
            handles.setdefault(label, handle)
    figure.align_ylabels()
    if labels := [it for it in dict.fromkeys([*order, *handles]) if it in handles]:
        columns = _legend_columns(labels)
        figure.set_figheight(figure.get_figheight() + 0.16 * (math.ceil(len(labels) / columns) - 1))
        figure.legend(
            [handles[it] for it in labels], labels, loc="outside upper center", ncols=columns
        )
    return figure


def save(draw: Callable[[], "Figure"], stem: Path, formats: Iterable[str] = FORMATS) -> str:
    """Draws a figure, and saves it in each format. Returns what it has to `explain`."""
    import matplotlib

    with matplotlib.rc_context(_SETTINGS):
        figure = draw()
        for suffix in formats:
            figure.savefig(stem.with_suffix(f".{suffix}"), **FORMATS[suffix])
    return str(figure.get_label())
