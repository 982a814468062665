"""The image transformer's costs beside the paper's: the form that Tables 3 and 4 share."""

from collections.abc import Mapping

from offpath.lab import Table
from offpath.results import Figure, plots
from offpath.results.estimates import significant
from offpath.results.samples import Samples

from . import backends

SERIES = {it: backends.SERIES[it] for it in ("lambda", "python", "container", "native")}
#: By measure and then by series.
Stated = Mapping[str, Mapping[str, float]]


def plot(samples: Samples, measures: Mapping[str, str], paper: Stated) -> Figure:
    def panel(column: str, label: str) -> plots.Bars:
        stated = [plots.Published(it, "grey", y) for it, y in paper.get(column, {}).items()]
        groups = ("workload", backends.WORKLOADS)
        return plots.Bars("", samples, groups, (column, label), log_y=True, paper=stated)

    return plots.bar_grid([[panel(*it) for it in measures.items()]], SERIES)


def tabulate(caption: str, samples: Samples, measures: Mapping[str, str], paper: Stated) -> Table:
    rows = []
    for column, label in measures.items():
        means = (samples.where(series=it).mean(column).value for it in SERIES)
        rows.append([label, *map(significant, means)])
        if stated := paper.get(column):
            cells = (f"{stated[it]:,g}" if it in stated else "" for it in SERIES)
            rows.append([f"{label}, in the paper", *cells])
    return Table(caption, ["", *SERIES.values()], rows)
