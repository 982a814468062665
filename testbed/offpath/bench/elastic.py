"""Functions that start from zero replicas."""

from collections.abc import Iterator

from offpath.bench.result import Result
from offpath.lab import Lab
from offpath.lab import starts as start_lab


def starts(lab: Lab) -> Iterator[Result]:
    """Each sample is a single start, so there are more of them."""
    samples = start_lab.measure(lab.target, ["cold", "warm", "fork"], 2 * lab.parameters["repeats"])

    def against(peer: str, comparison: str, column: str, at_most: float) -> Result:
        return Result(
            name="starts",
            comparison=comparison,
            unit=" ms",
            ours=samples.where(series="fork").mean(column).value / 1e6,
            peer=samples.where(series=peer).mean(column).value / 1e6,
            result=samples.ratio(column, "fork", peer),
            at_most=at_most,
        )

    yield against(start_lab.BARE, "time of a fork start against a bare fork", "ready", 1.5)
    for mode in ("warm", "cold"):
        yield against(mode, f"time to the first request, fork against {mode}", "request", 0.1)
