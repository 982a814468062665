"""Means with 95% confidence intervals, by Student's t."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

CONFIDENCE = 0.95


def significant(value: float) -> str:
    """Three significant digits, without an exponent."""
    digits = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, digits):,.{max(digits, 0)}f}"


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    def describe(self, unit: str = "") -> str:
        value, low, high = map(significant, (self.value, self.low, self.high))
        return f"{value}{unit} ({low} to {high})"


def _central_mass(t: float, freedom: int) -> float:
    """P(|T| < t), by the finite series of Abramowitz and Stegun 26.7.3 and 26.7.4."""
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    total, term = 0.0, math.cos(angle) if odd else 1.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    series = math.sin(angle) * total
    return 2 / math.pi * (angle + series) if odd else series


@cache
def critical_t(freedom: int) -> float:
    low, high = 0.0, 16.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, freedom) < CONFIDENCE else (low, middle)
    return high


def mean(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        raise ValueError("a confidence interval needs at least two repeats")
    centre = statistics.fmean(values)
    margin = critical_t(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return Estimate(centre, centre - margin, centre + margin)


def difference(before: Sequence[float], after: Sequence[float]) -> Estimate:
    """Of the means of two independent samples, by Welch's t."""
    if min(len(before), len(after)) < 2:
        raise ValueError("a confidence interval needs at least two repeats")
    centre = statistics.fmean(after) - statistics.fmean(before)
    parts = [(statistics.variance(it) / len(it), len(it) - 1) for it in (before, after)]
    variance = sum(part for part, _ in parts)
    if variance == 0:
        return Estimate(centre, centre, centre)
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    margin = critical_t(max(1, math.floor(freedom + 1e-9))) * math.sqrt(variance)
    return Estimate(centre, centre - margin, centre + margin)


def geometric_mean(values: Sequence[float]) -> Estimate:
    """For ratios: it gives the same answer whichever way up they are taken."""
    logs = mean([math.log(value) for value in values])
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))
