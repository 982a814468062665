"""A distribution of latencies as samples, for Figures 6 and 8."""

from collections.abc import Iterator, Mapping

from offpath.lab.lambdas import Report
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

LATENCY = ("latency_us", "Latency (µs)")
MEAN = ("mean_us", "Mean latency (µs)")
PERCENTILE = ("percentile", "Percentile (%)")
PERCENTILES = [1, 5, *range(10, 100, 10), 95, 99]


def rows(point: Sample, report: Report) -> Iterator[Sample]:
    """One for each percentile. All have the same mean."""
    for rank in PERCENTILES:
        found = {"latency_us": report.percentiles_us[rank - 1], "mean_us": report.latency_us}
        yield {**point, "percentile": rank, **found}


def summary(samples: Samples, series: Mapping[str, str]) -> Iterator[list[str]]:
    """Each series' label, mean, median and 99th percentile."""
    for name, label in series.items():
        median, tail = (samples.where(series=name, percentile=it) for it in (50, 99))
        found = [median.mean("mean_us"), median.mean("latency_us"), tail.mean("latency_us")]
        yield [label, *(significant(it.value) for it in found)]
