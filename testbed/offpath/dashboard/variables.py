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
_ON_EACH_REFRESH, _HIDDEN = 2, 2
_DESCENDING, _NATURAL = 2, 7


def matcher(label: str, variable: str) -> str:
    return rf"{label}=~`${{{variable}:regex}}([\x60\x24](?s:.*))?`"


def _values(name: str, selector: str, label: str) -> Json:
    return {
        "name": name,
        "type": "query",
        "datasource": DATASOURCE,
        "query": f"label_values({selector}, {label})",
        "regex": SHOWN_AND_VALUE,
        "refresh": _ON_EACH_REFRESH,
    }


def run(selector: str) -> Json:
    """One of the runs that have `selector`, the latest by default."""
    return _values("run", selector, "run") | {"label": "Run", "sort": _DESCENDING}


def every(name: str, selector: str, label: str) -> Json:
    """All the values of `label`, for a panel to be repeated by."""
    return _values(name, selector, label) | {
        "hide": _HIDDEN,
        "sort": _NATURAL,
        "multi": True,
        "includeAll": True,
        "current": {"text": "All", "value": "$__all"},
    }
