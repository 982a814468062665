"""An experiment's panels, from its `axes` and `measures`."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from offpath.dashboard import variables
from offpath.dashboard.variables import DATASOURCE, Json
from offpath.lab.experiment import Experiment
from offpath.live.stream import label_of
from offpath.results.columns import SERIES

#: A label that names one line of a figure. No axis gets a label that starts so.
_LINE = "_line"
_VERDICTS = {
    "reproduced": "green",
    "same-direction": "blue",
    "differs": "red",
    "inconclusive": "orange",
    "needs-hardware": "text",
}


def _quoted(text: str) -> str:
    """As a PromQL string, with no dollar for Grafana to expand."""
    return json.dumps(text, ensure_ascii=False).replace("$", r"\x24")


def _step(id_: str, **options: object) -> Json:
    return {"id": id_, "options": options}


def _override(field: str, properties: Json) -> Json:
    return {
        "matcher": {"id": "byName", "options": field},
        "properties": [{"id": key, "value": value} for key, value in properties.items()],
    }


def _panel(kind: str, title: str, query: str, steps: Iterable[Json]) -> Json:
    return {
        "type": kind,
        "title": title,
        "datasource": DATASOURCE,
        "targets": [{"refId": "A", "expr": query, "instant": True, "format": "table"}],
        "transformations": list(steps),
    }


@dataclass(frozen=True)
class Figure:
    """The first axis is x, and the second gets a panel for each of its values."""

    experiment: Experiment

    @property
    def _x(self) -> str:
        return next(iter(self.experiment.axes), SERIES)

    @property
    def _others(self) -> list[str]:
        return [axis for axis in self.experiment.axes if axis not in (self._x, SERIES)]

    @property
    def _selection(self) -> str:
        return f"{variables.matcher('run', 'run')}, experiment={_quoted(self.experiment.id)}"

    @property
    def _x_is_a_number(self) -> bool:
        """No definition says so outright. Where this errs, bars are drawn, which suit any x."""
        swept = [self.experiment.parameters.get(it) for it in (self._x, f"{self._x}s")]
        has_unit = self.experiment.axes.get(self._x, "").endswith(")")
        lists = [it for it in swept if isinstance(it, list | tuple)]
        return all(isinstance(it, int | float) for it in lists[0]) if lists else has_unit

    @property
    def facets(self) -> Json | None:
        """The variable that its panels are repeated by."""
        if not self._others:
            return None
        name = re.sub(r"\W", "_", f"facet_{self.experiment.id}")
        selector = f"offpath_sample{{{self._selection}}}"
        return variables.every(name, selector, label_of(self._others[0]))

    def _query(self, measure: str) -> str:
        matchers = [self._selection, f"measure={_quoted(measure)}"]
        if self.facets:
            matchers.append(variables.matcher(label_of(self._others[0]), self.facets["name"]))
        samples = f"last_over_time(offpath_sample{{{', '.join(matchers)}}}[$__range])"
        lines = [label_of(it) for it in [SERIES, *self._others[1:]] if it != self._x]
        sources = ", ".join(map(_quoted, lines or ["measure"]))
        named = f'label_join({samples}, "{_LINE}", " ", {sources})'
        # An experiment need not have series.
        named = f'label_replace({named}, "{_LINE}", {_quoted(measure)}, "{_LINE}", "")'
        return f"avg by ({label_of(self._x)}, {_LINE}) ({named})"

    def plot(self, measure: str) -> Json:
        x, is_line = label_of(self._x), self._x_is_a_number
        matrix = _step(
            "groupingToMatrix", rowField=x, columnField=_LINE, valueField="Value", emptyValue="null"
        )
        # What that transformation calls its first column.
        across = f"{x}\\{_LINE}"
        steps = [_step("sortBy", sort=[{"field": _LINE}]), matrix]
        if is_line:
            to_number = {"targetField": across, "destinationType": "number"}
            steps.append(_step("convertFieldType", conversions=[to_number]))
        steps.append(_step("sortBy", sort=[{"field": across}]))

        title = " ".join(self.experiment.measures[measure].split())
        panel = _panel("trend" if is_line else "barchart", title, self._query(measure), steps)
        style = {"showPoints": "always", "spanNulls": True} if is_line else {}
        x_label = {"custom.axisLabel": self.experiment.axes.get(self._x, "")}
        panel |= {
            "description": "The mean over the repeats so far. The report has the intervals.",
            "options": {"xField": across},
            "fieldConfig": {
                "defaults": {"custom": {"axisSoftMin": 0, **style}},
                "overrides": [_override(across, x_label)],
            },
        }
        if self.facets:
            name, label = self.facets["name"], self.experiment.axes[self._others[0]]
            panel |= {"title": f"{title}, {label}: ${{{name}:text}}", "repeat": name}
        return panel

    def means(self) -> Json:
        """In place of plots, for an experiment that names no measures."""
        samples = f"last_over_time(offpath_sample{{{self._selection}}}[$__range])"
        hide = _step("organize", excludeByName={"Time": True})
        return _panel(
            "table", "Means", f"avg without (run, experiment, repeat) ({samples})", [hide]
        )

    def claims(self) -> Json:
        columns = {"claim": "Claim", "paper": "Paper", "measured": "Here", "verdict": "Verdict"}
        found = f"last_over_time(offpath_claim_info{{{self._selection}}}[$__range])"
        arrange = _step(
            "organize",
            excludeByName={"Time": True, "Value": True},
            indexByName={column: index for index, column in enumerate(columns)},
            renameByName=columns,
        )
        colours = {verdict: {"color": colour} for verdict, colour in _VERDICTS.items()}
        verdicts = {
            "custom.width": 130,
            "custom.cellOptions": {"type": "color-text"},
            "mappings": [{"type": "value", "options": colours}],
        }
        steps = [_step("sortBy", sort=[{"field": "claim"}]), arrange]
        query = f"max by ({', '.join(columns)}) ({found})"
        return _panel("table", "The paper's claims", query, steps) | {
            "description": self.experiment.source,
            "fieldConfig": {
                "defaults": {"custom": {"wrapText": True}},
                "overrides": [
                    _override("Paper", {"custom.width": 140}),
                    _override("Here", {"custom.width": 170}),
                    _override("Verdict", verdicts),
                ],
            },
        }
