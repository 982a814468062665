import math
import random
from collections import Counter

import pytest

from offpath.results import claims, estimates
from offpath.results.estimates import Estimate
from offpath.results.samples import Samples, jain


@pytest.mark.parametrize(
    ("freedom", "tabled"),
    [(1, 12.706), (2, 4.303), (3, 3.182), (4, 2.776), (9, 2.262), (120, 1.980)],
)
def test_student_s_t_matches_the_tables(freedom, tabled):
    assert estimates.critical_t(freedom) == pytest.approx(tabled, abs=5e-4)


def test_intervals_cover_the_truth_19_times_in_20():
    draw = random.Random(1).gauss
    intervals = [estimates.mean([draw(10, 3) for _ in range(4)]) for _ in range(4000)]
    assert sum(it.low <= 10 <= it.high for it in intervals) / 4000 == pytest.approx(0.95, abs=0.01)


def samples(**levels):
    """Each series at its level, on a machine whose speed drifts tenfold between repeats."""
    noise = random.Random(1).uniform
    return Samples(
        {"series": series, "repeat": repeat, "y": level * drift * noise(0.99, 1.01)}
        for series, level in levels.items()
        for repeat, drift in enumerate([1, 10, 3, 7])
    )


def test_drift_between_repeats_cancels_in_a_ratio():
    ratio = samples(a=3, b=1).ratio("y", "a", "b")
    assert 2.9 < ratio.low < ratio.high < 3.1


@pytest.mark.parametrize(
    ("paper", "value", "low", "high", "verdict"),
    [
        ((2.4, 4.1), 3.0, 2.5, 3.6, "reproduced"),
        ((2.4, 4.1), 2.41, 1.93, 3.0, "reproduced"),
        ((2.4, 4.1), 2.41, 1.91, 3.0, "same-direction"),
        ((2.4, 4.1), 1.91, 1.75, 2.09, "same-direction"),
        ((2.4, 4.1), 9.0, 8.0, 10.0, "same-direction"),
        ((2.4, 4.1), 1.1, 1.05, 1.15, "same-direction"),
        ((2.4, 4.1), 1.08, 1.05, 1.15, "differs"),
        ((2.4, 4.1), 0.8, 0.7, 0.9, "differs"),
        ((2.4, 4.1), 1.02, 0.95, 1.1, "differs"),
        ((2.4, 4.1), 2.0, 0.9, 4.4, "inconclusive"),
        (1.3, 1.01, 1.005, 1.015, "differs"),
        (1.3, 1.02, 1.001, 1.25, "inconclusive"),
        (1.3, 1.23, 1.1, 1.4, "reproduced"),
        (1.2, 0.93, 0.91, 0.95, "differs"),
        (0.5, 0.55, 0.5, 0.6, "reproduced"),
        (0.5, 0.8, 0.7, 0.9, "same-direction"),
        (0.5, 2.0, 1.5, 2.5, "differs"),
        ((0.9, 1.4), 1.1, 0.95, 1.3, "reproduced"),
        ((0.9, 1.4), 1.0, 0.85, 1.2, "inconclusive"),
        ((0.9, 1.4), 0.8, 0.75, 0.85, "differs"),
    ],
)
def test_the_verdict_on_a_ratio(paper, value, low, high, verdict):
    assert claims.ratio("", paper, Estimate(value, low, high)).verdict == verdict


def band_by_the_rule(paper):
    if isinstance(paper, tuple):
        low, high = band_by_the_rule((paper[0] * paper[1]) ** 0.5)
        return min(low, paper[0]), max(high, paper[1])
    if paper < 1:
        return tuple(1 / it for it in reversed(band_by_the_rule(1 / paper)))
    return max(paper / 1.25, paper**0.75), min(1.25 * paper, paper**1.25)


def test_no_ratio_is_reproduced_whose_estimate_is_outside_the_band():
    draw, seen = random.Random(1), Counter()
    for _ in range(20_000):
        scale = draw.choice([0.05, 0.5, 5])
        ends = sorted(math.exp(draw.gauss(0, scale)) for _ in range(2))
        paper = draw.choice([ends[0], ends[1], tuple(ends)])
        value = draw.choice(ends) * math.exp(draw.gauss(0, min(scale, 0.4)))
        reach = math.exp(draw.expovariate(10))
        here = Estimate(value, value / reach, value * reach)
        verdict = claims.ratio("", paper, here, tolerance=draw.choice([None, 0.05, 9])).verdict
        low, high = band_by_the_rule(paper)
        assert claims.band(paper) == pytest.approx((low, high))
        if verdict == "reproduced":
            assert low <= value <= high
            assert low / 1.25 <= here.low <= here.high <= high * 1.25
        seen[verdict] += 1

        inverse = (1 / paper[1], 1 / paper[0]) if isinstance(paper, tuple) else 1 / paper
        turned = claims.ratio("", inverse, Estimate(1 / value, 1 / here.high, 1 / here.low))
        assert turned.verdict == claims.ratio("", paper, here).verdict
    assert len(seen) == 4
    assert min(seen.values()) > 1000


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(0.96, 1.04, "reproduced"), (0.99, 1.06, "inconclusive"), (1.06, 1.1, "differs")],
)
def test_no_difference_needs_the_whole_interval_within_its_bounds(low, high, verdict):
    claim = claims.ratio("", 1, Estimate((low + high) / 2, low, high), tolerance=0.05)
    assert (claim.verdict, claim.paper) == (verdict, "1×, taken to ±5%")


def test_the_interval_of_a_sweep_s_best_point_covers_the_truth():
    """All twenty points are equal, so the best one is best by luck alone."""
    draw, covered, naive = random.Random(1).lognormvariate, 0, 0
    for _ in range(500):
        points = [[2 * draw(0, 0.1) for _ in range(6)] for _ in range(20)]
        found = estimates.extreme(max, points)
        own = max(map(estimates.geometric_mean, points), key=lambda it: it.value)
        assert found.value == own.value
        covered += found.low <= 2 <= found.high
        naive += own.low <= 2 <= own.high
    assert naive < 400 < 475 <= covered


def test_rows_of_one_repeat_are_one_observation():
    rows = [{"repeat": repeat, "y": y} for repeat, y in enumerate([1, 2, 4])]
    assert Samples(rows * 50).mean("y") == Samples(rows).mean("y")
    with pytest.raises(ValueError, match="two repeats"):
        Samples(rows[:1] * 50).mean("y")


@pytest.mark.parametrize(
    ("fidelities", "verdict"),
    [
        (["hardware"], "reproduced"),
        (["software"], "needs-hardware"),
        (["emulated"], "needs-hardware"),
        (["hardware", "software"], "needs-hardware"),
        ([None], "needs-hardware"),
    ],
)
def test_a_claim_about_a_device_is_judged_only_on_it(fidelities, verdict):
    taken = Samples({"fidelity": it} for it in fidelities)
    claim = claims.only_on_hardware(taken, "a DPU", claims.ratio("", 2, Estimate(2.1, 2, 2.2)))
    assert claim.verdict == verdict
    assert "2.10×" in (claim.measured if verdict == "reproduced" else claim.note)


@pytest.mark.parametrize(
    ("b", "verdict", "measured"),
    [(2, "reproduced", "A < B < C"), (4, "differs", "A < C < B"), (1, "inconclusive", None)],
)
def test_the_verdict_on_an_order(b, verdict, measured):
    claim = claims.order("", samples(a=1, b=b, c=3), "y", {"a": "A", "b": "B", "c": "C"})
    assert claim.verdict == verdict
    assert measured in {None, claim.measured}


@pytest.mark.parametrize(("value", "verdict"), [(5.75, "reproduced"), (5.65, "same-direction")])
def test_a_ratio_may_be_held_to_a_tolerance_that_it_states(value, verdict):
    claim = claims.ratio("", 6, Estimate(value, 5.5, 5.9), tolerance=0.05)
    assert (claim.verdict, claim.paper) == (verdict, "6×, taken to ±5%")


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (2, 4, "reproduced"),
        (1, 3, "inconclusive"),
        (3, 5, "inconclusive"),
        (0, 1.9, "differs"),
        (4.1, 5, "differs"),
    ],
)
def test_the_verdict_on_bounds(low, high, verdict):
    claim = claims.within("", "few", Estimate((low + high) / 2, low, high), at_least=2, at_most=4)
    assert (claim.verdict, claim.paper) == (verdict, "few, taken as at least 2 and at most 4")


@pytest.mark.parametrize(
    ("fidelity", "verdict"), [("software", "reproduced"), ("emulated", "needs-hardware")]
)
def test_speed_is_not_judged_under_emulation(fidelity, verdict):
    claim = claims.ratio("", 2, Estimate(2.1, 2, 2.2))
    claim = claims.unless_emulated(Samples([{"fidelity": fidelity}]), "an RNIC", claim)
    assert claim.verdict == verdict
    assert ("an RNIC" in claim.measured) == ("2.10×" in claim.note) == (fidelity == "emulated")


def test_rows_combine_within_a_repeat_and_never_across():
    combined = samples(a=3, b=1).combined("y", sum, keeping=[])
    assert [row["y"] for row in combined] == pytest.approx([4, 40, 12, 28], rel=0.01)


@pytest.mark.parametrize(("amounts", "index"), [([5, 5], 1), ([7, 0, 0, 0], 0.25), ([1, 3], 0.8)])
def test_jain_s_index(amounts, index):
    assert jain(amounts) == pytest.approx(index)
