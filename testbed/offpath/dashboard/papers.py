"""A dashboard for each paper: every figure beside what the paper claims of it."""

from collections.abc import Iterator, Sequence

from offpath.dashboard import variables
from offpath.dashboard.figures import Figure
from offpath.dashboard.variables import Json
from offpath.lab.experiment import Experiment

WIDTH, HEIGHT = 24, 10
#: What the papers' dashboards take from a fixed one, so that all look alike.
_SHARED = ["tags", "schemaVersion", "timepicker", "links"]


def _placed(panel: Json, x: int, y: int, width: int, height: int = HEIGHT) -> Json:
    return panel | {"gridPos": {"x": x, "y": y, "w": width, "h": height}}


def _row(title: str, y: int, folded: Sequence[Json] = ()) -> Json:
    row = {"type": "row", "title": title, "collapsed": bool(folded), "panels": list(folded)}
    return _placed(row, 0, y, WIDTH, 1)


def _section(figure: Figure, y: int) -> Iterator[Json]:
    """The headline measure beside the claims, and the other measures in a folded row."""
    experiment, half = figure.experiment, WIDTH // 2
    headline, *rest = [figure.plot(it) for it in experiment.measures] or [figure.means()]
    yield _row(f"{experiment.id}: {experiment.title}", y)
    yield _placed(headline | {"repeatDirection": "v"}, 0, y + 1, half)
    yield _placed(figure.claims(), half, y + 1, half)
    if rest:
        top = y + HEIGHT + 2
        folded = [
            _placed(panel | {"repeatDirection": "h"}, 0, top + HEIGHT * index, WIDTH)
            for index, panel in enumerate(rest)
        ]
        yield _row(f"{experiment.id}: other measures", top - 1, folded)


def dashboard(paper: str, experiments: Sequence[Experiment], like: Json) -> Json:
    figures = [Figure(experiment) for experiment in experiments]
    panels: list[Json] = []
    for figure in figures:
        panels += _section(figure, sum(panels[-1]["gridPos"][it] for it in "yh") if panels else 0)
    folded = [inner for panel in panels for inner in panel.get("panels", [])]
    for number, panel in enumerate([*panels, *folded], 1):
        panel["id"] = number
    runs = variables.run(f'offpath_experiment_progress_ratio{{experiment=~"{paper}/.*"}}')
    return {key: like[key] for key in _SHARED} | {
        "uid": f"offpath-paper-{paper}",
        "title": f"Paper: {paper}",
        # Each sample is written once, so the range must reach back to the start of the run.
        "time": {"from": "now-7d", "to": "now"},
        "refresh": "5s",
        "templating": {"list": [runs, *(it for figure in figures for it in figure.lookups())]},
        "panels": panels,
    }
