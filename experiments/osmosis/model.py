"""The paper's NIC and its set-ups, and what all its figures ask of samples."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from offpath.lab.nic import Report
from offpath.results import estimates
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample, Samples, jain

METHOD = """\
A cycle-level model of the paper's NIC: 4 clusters of 8 RISC-V PUs at 1 GHz, on 400 Gbit/s links. \
It executes each kernel's compiled instructions. Its constants are measured on PsPIN's RTL, and \
docs/osmosis.md says how closely the two agree. Repeats differ only in their seed, so an interval \
covers the traffic's randomness and none of the model's error; a value that no seed changes has \
none."""

NO_CAUSE = "No cause is known."

PUS, LINK_GBPS = 32, 400
SIZES = [64, 128, 256, 512, 1024, 2048, 4096]
SIZE = ("size", "Packet size (bytes)")
TIME = ("time_us", "Time (µs)")
#: The series of `fairness_over_time`.
FAIRNESS = {"jain": "Jain's index, of tenants with work"}

#: PsPIN as it was, with no management.
REFERENCE = {"scheduler": "rr", "io_scheduler": "fifo", "fragmentation": "none"}
#: The same in the mixes.
MIX_REFERENCE = REFERENCE | {"scheduler": "wrr"}


def osmosis(fragment: int = 512) -> dict[str, Any]:
    """As the authors' simulation has it."""
    return REFERENCE | {"scheduler": "wlbvt", "fragmentation": "mixed", "fragment": fragment}


def budget(size: float, pus: int = PUS, gbps: int = LINK_GBPS) -> float:
    """The per-packet budget in cycles: for how long each PU may work and keep up with the link."""
    return pus * 8 * size / gbps


def timeline(reports: Mapping[str, Report]) -> Iterator[dict[str, Any]]:
    for name, report in reports.items():
        for window in report["timeline"]:
            measures = {column: window[column] for column in ("pus", "io_gbps", "active")}
            yield {"series": name, "time_us": window["end"] / 1000, **measures}


def contended(run: Samples) -> dict[float, list[Sample]]:
    """The windows of one run in which two or more tenants had work throughout, with their rows."""
    windows: dict[float, list[Sample]] = {}
    for row in run.where(active=1):
        windows.setdefault(row["time_us"], []).append(row)
    return {time: rows for time, rows in windows.items() if len(rows) > 1}


def fairness(run: Samples, column: str) -> dict[float, float]:
    """Jain's index among those tenants, for each such window in which any got something."""
    shares = {time: [row[column] for row in rows] for time, rows in contended(run).items()}
    return {time: jain(amounts) for time, amounts in shares.items() if any(amounts)}


def mean_fairness(run: Samples, column: str) -> float:
    return statistics.fmean(fairness(run, column).values())


def fairness_over_time(title: str, run: Samples, column: str) -> Curves:
    points = fairness(run, column).items()
    rows = Samples({"series": "jain", "time_us": time, "jain": it} for time, it in points)
    return Curves(title, rows, TIME, ("jain", "Jain's index"), top=1.05)


def per_repeat(samples: Samples, value: Callable[[Samples], float]) -> Estimate:
    return estimates.geometric_mean([value(run) for run in samples.split("repeat")])


def extreme(
    pick: Callable[[Iterable[float]], float], rows: Iterable[Sample], column: str, *over: str
) -> Estimate:
    """The `max` or `min` of `column` over the points of those axes."""
    return estimates.extreme(pick, [it.by_repeat(column) for it in Samples(rows).split(*over)])
