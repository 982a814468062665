"""Dashboard variables whose values stay text in a query, whatever characters they hold.

No format of Grafana's escapes a value for PromQL's quoted strings, so it goes into a raw string as
a regular expression. That leaves the backtick, which would end the string, and the dollar, which
Grafana would expand again. A variable's value therefore stops before the first of those, and the
matcher accepts any rest. The whole name is still what is shown.
"""

from typing import Any

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "offpath"}
SHOWN_AND_VALUE = r"/^(?<text>(?<value>[^\x60\x24]+).*)/s"
LABEL_NAMES = r'/[{,]([A-Za-z_]\w*)="/g'
_ON_EACH_REFRESH, _HIDDEN = 2, 2
_DESCENDING, _NATURAL = 2, 7
_ALL = {
    "hide": _HIDDEN,
    "sort": _NATURAL,
    "multi": True,
    "includeAll": True,
    "current": {"text": "All", "value": "$__all"},
}


def matcher(label: str, variable: str) -> str:
    return rf"{label}=~`${{{variable}:regex}}([\x60\x24](?s:.*))?`"


def _variable(name: str, query: str, regex: str) -> Json:
    return {
        "name": name,
        "type": "query",
        "datasource": DATASOURCE,
        "query": query,
        "regex": regex,
        "refresh": _ON_EACH_REFRESH,
    }


def run(selector: str) -> Json:
    """One of the runs that have `selector`, the latest by default."""
    variable = _variable("run", f"label_values({selector}, run)", SHOWN_AND_VALUE)
    return variable | {"label": "Run", "sort": _DESCENDING}


def every_value(name: str, selector: str, label: str) -> Json:
    """For a panel to be repeated by."""
    return _variable(name, f"label_values({selector}, {label})", SHOWN_AND_VALUE) | _ALL


def every_label(name: str, query: str) -> Json:
    """The names of the labels in a query's result, for `arguments`."""
    # An empty list would leave a comma dangling, so there is always one that no sample has.
    query += ' or label_replace(vector(1), "_", "-", "", "")'
    return _variable(name, f"query_result({query})", LABEL_NAMES) | _ALL


def arguments(variable: str) -> str:
    return f"${{{variable}:doublequote}}"
