"""Means with 95% confidence intervals, by Student's t."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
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
        return f"{value}{unit}" if low == high else f"{value}{unit} ({low} to {high})"


def exact(value: float) -> Estimate:
    """For what is counted and cannot vary, such as gates or instructions. It has no interval."""
    return Estimate(value, value, value)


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
def critical_t(freedom: int, confidence: float = CONFIDENCE) -> float:
    # One degree of freedom has the heaviest tails, and a closed form.
    low, high = 0.0, math.tan(math.pi / 2 * confidence)
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if _central_mass(middle, freedom) < confidence else (low, middle)
    return high


def mean(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Each value must come from a repeat of its own."""
    if len(values) < 2:
        raise ValueError("a confidence interval needs at least two repeats")
    centre = statistics.fmean(values)
    error = statistics.stdev(values) / math.sqrt(len(values))
    margin = critical_t(len(values) - 1, confidence) * error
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


def geometric_mean(values: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """For ratios: it gives the same answer whichever way up they are taken."""
    logs = mean([math.log(value) for value in values], confidence)
    return Estimate(math.exp(logs.value), math.exp(logs.low), math.exp(logs.high))


def extreme(
    pick: Callable[[Iterable[float]], float],
    points: Sequence[Sequence[float]],
    average: Callable[[Sequence[float], float], Estimate] = geometric_mean,
) -> Estimate:
    """The `max` or `min` over a sweep, for a paper's "up to". Each point has its repeats' values.

    The point that came out best was partly lucky, so its own interval would be too kind. These
    intervals hold for all points at once (Bonferroni), and so their extremes bound the true one.
    """
    found = [average(it, 1 - (1 - CONFIDENCE) / len(points)) for it in points]
    return Estimate(
        pick(it.value for it in found), pick(it.low for it in found), pick(it.high for it in found)
    )
