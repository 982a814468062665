"""Runs `offpath dashboard`, and asks its Prometheus what Grafana would."""

import http.client
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

from harness import ROOT

SOURCE = (ROOT / "dashboards/provisioning/datasources/offpath.yaml").read_text()
RANGE_S, STEP_S = 600, int(re.search(r"timeInterval: (\d+)s", SOURCE)[1])
BUILT_IN = {"$__range": RANGE_S, "$__rate_interval": 4 * STEP_S, "$__interval": STEP_S}


def get(url, path, body=None, headers=None):
    with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=20)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        response.body = response.read()
        return response


class Prometheus:
    def __init__(self, url, instant=None):
        self.url, self.instant = url, instant

    def at(self, instant):
        return Prometheus(self.url, instant)

    def ask(self, path, **parameters):
        answer = json.loads(get(self.url, f"/api/v1/{path}?{urlencode(parameters)}").body)
        assert answer["status"] == "success", (parameters, answer)
        return answer["data"]

    def now(self, query):
        """Labels and value of each series."""
        found = self.ask("query", query=query, time=self.instant or time.time())["result"]
        return [(it["metric"], float(it["value"][1])) for it in found]

    def lately(self, query):
        """The same, for each point of each series."""
        end = int(self.instant or time.time()) + 1
        found = self.ask("query_range", query=query, start=end - RANGE_S, end=end, step=STEP_S)[
            "result"
        ]
        return [(it["metric"], float(value)) for it in found for _, value in it["values"]]


class Dashboard:
    """Kept within `folder`, apart from any other."""

    ANY_PORTS = ("--port", "0", "--prometheus-port", "0")

    @staticmethod
    def environment(folder):
        (folder / "tmp").mkdir(exist_ok=True)
        return {
            "OFFPATH_DASHBOARD_DIR": str(folder / "rendezvous"),
            "OFFPATH_PROMETHEUS": "",
            "TMPDIR": str(folder / "tmp"),
        }

    def __init__(self, folder, *arguments, env=None):
        self.folder = folder
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "offpath", "dashboard", *self.ANY_PORTS, *arguments],
                env=os.environ | self.environment(folder) | (env or {}),
                stdout=subprocess.PIPE,
                stderr=log,
            )

    def __enter__(self):
        try:
            self.urls = dict(
                it.split(": ") for it in self.process.stdout.read1().decode().splitlines()
            )
            assert self.urls, self.log
        except BaseException:
            self.__exit__()
            raise
        self.prometheus = Prometheus(self.urls["Prometheus"])
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.communicate(timeout=30)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def children(self):
        """In the order that they were started."""
        pid = self.process.pid
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def as_regex(values):
    """Grafana's `regex` format."""
    escaped = [re.sub(r"[\\^$*+?.()|[\]{}/]", r"\\\g<0>", value) for value in values]
    return escaped[0] if len(escaped) == 1 else f"({'|'.join(escaped)})"


class View:
    """A dashboard with its variables at their defaults, but for those `chosen` by what is shown."""

    def __init__(self, prometheus, dashboard, **chosen):
        self.prometheus, self.dashboard = prometheus, dashboard
        self.options, self.values, self.patterns = {}, {}, {}
        for variable in dashboard["templating"]["list"]:
            name = variable["name"]
            options = self.options[name] = self._options(variable)
            if name in chosen:
                self.values[name] = [options[it] for it in options if it.endswith(chosen[name])]
            else:
                self.values[name] = list(options.values())[
                    : None if "includeAll" in variable else 1
                ]
            whole = None if name in chosen else variable.get("allValue")
            self.patterns[name] = whole or as_regex(self.values[name])

    def _options(self, variable):
        """Values by what is shown."""
        if query := re.fullmatch(r"query_result\((.+)\)", variable["query"]):
            found = [labels.items() for labels, _ in self.prometheus.now(self.expand(query[1]))]
            text = " ".join("{" + ",".join(f'{k}="{v}"' for k, v in it) + "}" for it in found)
            return {it: it for it in sorted(re.findall(variable["regex"][1:-2], text))}
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        names = self.prometheus.ask(f"label/{label}/values", **{"match[]": self.expand(selector)})
        pattern = variable["regex"].removeprefix("/").removesuffix("/s").replace("(?<", "(?P<")
        found = [
            re.search(pattern, it, re.S) for it in sorted(names, reverse=variable["sort"] == 2)
        ]
        return {it["text"]: it["value"] for it in found if it}

    def expand(self, query, repeat=None):
        quoted = {name: ",".join(f'"{it}"' for it in own) for name, own in self.values.items()}
        query = re.sub(r"\$\{(\w+):doublequote\}", lambda it: quoted[it[1]], query)
        patterns = self.patterns | (repeat or {})
        query = re.sub(r"\$\{(\w+):regex\}", lambda it: patterns[it[1]], query)
        query = re.sub(r"\$__\w+", lambda it: f"{BUILT_IN[it[0]]}s", query)
        assert not re.search(r"\$[\w{]", query), f"Grafana would expand {query} again"
        return query

    def panels(self):
        for outer in self.dashboard["panels"]:
            yield from outer["panels"] if outer["type"] == "row" else [outer]

    def results(self, panel):
        """Of each query of each copy of the panel."""
        name = panel.get("repeat")
        repeats = [{name: as_regex([value])} for value in self.values.get(name, [])]
        for repeat in repeats or [None]:
            for target in panel["targets"]:
                ask = self.prometheus.now if target.get("instant") else self.prometheus.lately
                yield ask(self.expand(target["expr"], repeat))

    def panel(self, title):
        return next(panel for panel in self.panels() if panel["title"].startswith(title))

    def shown(self, title, query=0):
        return list(self.results(self.panel(title)))[query]

    def gaps(self):
        """The variables with no option, and the panels with a query that gives no number."""
        return [f"${name}" for name, values in self.values.items() if not values] + [
            f"{panel['title']} (panel {panel['id']})"
            for panel in self.panels()
            if not all(any(value == value for _, value in it) for it in self.results(panel))
        ]


def renamed(board, metric):
    return json.loads(re.sub(rf"\b{metric}\b", f"{metric}_renamed", json.dumps(board)))


def assert_filled_and_sensitive_to_names(prometheus, board, **chosen):
    assert View(prometheus, board, **chosen).gaps() == []
    metrics = set(re.findall(r"offpath_\w+", json.dumps(board)))
    assert len(metrics) > 2
    for metric in metrics:
        assert View(prometheus, renamed(board, metric), **chosen).gaps(), metric
