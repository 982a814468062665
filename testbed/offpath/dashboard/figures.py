"""An experiment's panels, from its `axes` and `measures`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from offpath.dashboard import variables
from offpath.dashboard.variables import DATASOURCE, Json
from offpath.lab.experiment import Experiment
from offpath.results.columns import SERIES
from offpath.runner.live.stream import label_of

_SAMPLE = "offpath_sample"
_NOT_AXES = ["run", "experiment", "measure", "repeat", "fidelity"]
#: Labels that queries add. No axis gets one that starts so.
_LINE, _ORDER = "_line", "_order"
_NOT_RUN = "Not run yet"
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


def _to_number(field: str) -> Json:
    conversion = {"targetField": field, "destinationType": "number"}
    return _step("convertFieldType", conversions=[conversion])


def _sort(field: str) -> Json:
    return _step("sortBy", sort=[{"field": field}])


@dataclass(frozen=True)
class Figure:
    """The first axis is x, the second gets a panel for each of its values, and the rest lines."""

    experiment: Experiment

    @property
    def _x(self) -> str:
        return next(iter(self.experiment.axes), SERIES)

    @property
    def _facet(self) -> str | None:
        return next((it for it in self.experiment.axes if it not in (self._x, SERIES)), None)

    @property
    def _x_is_a_number(self) -> bool:
        """No definition says so outright. Where this errs, bars are drawn, which suit any x."""
        swept = [self.experiment.parameters.get(it) for it in (self._x, f"{self._x}s")]
        has_unit = self.experiment.axes.get(self._x, "").endswith(")")
        lists = [it for it in swept if isinstance(it, list | tuple)]
        return all(isinstance(it, int | float) for it in lists[0]) if lists else has_unit

    def _name(self, variable: str) -> str:
        return re.sub(r"\W", "_", f"{variable}_{self.experiment.id}")

    def _select(self, metric: str, *matchers: str) -> str:
        own = [variables.matcher("run", "run"), f"experiment={_quoted(self.experiment.id)}"]
        return f"{metric}{{{', '.join([*own, *matchers])}}}"

    def _last(self, metric: str, *matchers: str) -> str:
        return f"last_over_time({self._select(metric, *matchers)}[$__range])"

    def lookups(self) -> Iterator[Json]:
        """Its plots' variables. Only the samples know all the axes, so one looks them up."""
        if not self.experiment.measures:
            return
        placed = [label_of(it) for it in (SERIES, self._x, self._facet) if it]
        known = ", ".join(dict.fromkeys([*_NOT_AXES, *placed]))
        rest = f"group without ({known}) ({self._last(_SAMPLE)})"
        yield variables.every_label(self._name("axes"), rest)
        if self._facet:
            label = label_of(self._facet)
            yield variables.every_value(self._name("facet"), self._select(_SAMPLE), label)

    def _query(self, measure: str) -> str:
        x, matchers = label_of(self._x), [f"measure={_quoted(measure)}"]
        if self._facet:
            matchers.append(variables.matcher(label_of(self._facet), self._name("facet")))
        parts = [_quoted(SERIES)] * (x != SERIES) + [variables.arguments(self._name("axes"))]
        query = f'label_join({self._last(_SAMPLE, *matchers)}, "{_LINE}", " ", {", ".join(parts)})'
        # A figure may have one line, with no name of its own.
        query = f'label_replace({query}, "{_LINE}", {_quoted(measure)}, "{_LINE}", " *")'
        # With no row at all, Grafana would say that it cannot find the field of x.
        blank = f'label_replace(vector(NaN), "{_LINE}", "{_NOT_RUN}", "", "")'
        blank = f'label_replace({blank}, "{x}", "0", "", "")'
        query = f"avg by ({x}, {_LINE}) ({query}) or on() {blank}"
        return f'label_join({query}, "{_ORDER}", "", "{x}")'

    def plot(self, measure: str) -> Json:
        x, is_line = label_of(self._x), self._x_is_a_number
        matrix = _step(
            "groupingToMatrix", rowField=x, columnField=_LINE, valueField="Value", emptyValue="null"
        )
        # What that transformation calls its first column.
        across = f"{x}\\{_LINE}"
        # Labels are text, so x is put in order by a copy, which has numbers where it can.
        steps = [_sort(_LINE), _sort(x), _to_number(_ORDER), _sort(_ORDER), matrix]
        if is_line:
            steps.append(_to_number(across))

        title = self.experiment.measures[measure]
        panel = _panel("trend" if is_line else "barchart", title, self._query(measure), steps)
        style = {"showPoints": "auto", "spanNulls": True} if is_line else {}
        x_label = {"custom.axisLabel": self.experiment.axes.get(self._x, "")}
        panel |= {
            "description": "The mean over the repeats so far. The report has the intervals.",
            "options": {"xField": across},
            "fieldConfig": {
                "defaults": {"custom": {"axisSoftMin": 0, **style}},
                "overrides": [_override(across, x_label)],
            },
        }
        if self._facet:
            name, label = self._name("facet"), self.experiment.axes[self._facet]
            panel |= {"title": f"{title}, {label}: ${{{name}:text}}", "repeat": name}
        return panel

    def means(self) -> Json:
        """In place of plots, for an experiment that names no measures."""
        query = f"avg without (run, experiment, repeat) ({self._last(_SAMPLE)})"
        return _panel("table", "Means", query, [_step("organize", excludeByName={"Time": True})])

    def claims(self) -> Json:
        columns = {"claim": "Claim", "paper": "Paper", "measured": "Here", "verdict": "Verdict"}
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
        steps = [_sort("claim"), arrange]
        query = f"max by ({', '.join(columns)}) ({self._last('offpath_claim_info')})"
        return _panel("table", "The paper's claims", query, steps) | {
            "description": self.experiment.source,
            "fieldConfig": {
                "defaults": {"custom": {"wrapText": True}},
                "overrides": [
                    _override("Paper", {"custom.width": 190}),
                    _override("Here", {"custom.width": 180}),
                    _override("Verdict", verdicts),
                ],
            },
        }
