"""A paper's claims, and their verdicts. Verdicts are computed here and nowhere written by hand."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from offpath.results.estimates import Estimate
from offpath.results.samples import Samples

Verdict = Literal["reproduced", "same-direction", "differs", "inconclusive", "needs-hardware"]

TOLERANCE = 0.25

MEANINGS: Mapping[Verdict, str] = {
    "reproduced": (
        "The effect is shown, and is within 25% of the paper's value or range, unless the claim "
        "states a bound of its own."
    ),
    "same-direction": "The effect is shown, but is larger or smaller than that.",
    "differs": "The paper's value is ruled out, and there is no effect or the opposite one.",
    "inconclusive": "The samples fit both the paper's value and no effect, or there are none.",
    "needs-hardware": "It cannot be judged without the device that is named.",
}


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str
    measured: str
    verdict: Verdict
    #: What a reader must know to interpret it.
    note: str = ""


def ratio(
    text: str,
    paper: float | tuple[float, float],
    here: Estimate,
    note: str = "",
    tolerance: float = TOLERANCE,
) -> Claim:
    """A claim that one thing is `paper` times another, as one value or a range."""
    least, most = paper if isinstance(paper, tuple) else (paper, paper)
    low, high = least * (1 - tolerance), most * (1 + tolerance)
    is_shown = (least > 1 and here.low > 1) or (most < 1 and here.high < 1)
    verdict: Verdict
    if is_shown:
        verdict = "reproduced" if low <= here.value <= high else "same-direction"
    elif least <= 1 <= most and low <= here.low and here.high <= high:
        verdict = "reproduced"
    elif (
        here.high < low or here.low > high or not (least <= 1 <= most or here.low <= 1 <= here.high)
    ):
        verdict = "differs"
    else:
        verdict = "inconclusive"
    stated = f"{least:.3g}×" if least == most else f"{least:.3g}–{most:.3g}×"
    if tolerance != TOLERANCE:
        stated += f", taken to ±{tolerance:.0%}"
    return Claim(text, stated, here.describe("×"), verdict, note)


def within(
    text: str,
    paper: str,
    here: Estimate,
    *,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    unit: str = "",
    note: str = "",
) -> Claim:
    """A claim that the paper makes in words, `paper`, and that is taken to mean these bounds."""
    verdict: Verdict
    if at_least <= here.low and here.high <= at_most:
        verdict = "reproduced"
    else:
        verdict = "differs" if here.high < at_least or here.low > at_most else "inconclusive"
    limits = {"at least": at_least, "at most": at_most}
    bounds = [f"{words} {it:.3g}{unit}" for words, it in limits.items() if math.isfinite(it)]
    stated = f"{paper}, taken as {' and '.join(bounds)}"
    return Claim(text, stated, here.describe(unit), verdict, note)


def order(
    text: str, samples: Samples, column: str, rising: Mapping[str, str], note: str = ""
) -> Claim:
    """A claim that `column` rises from series to series. `rising` maps each to its label."""
    steps = [samples.ratio(column, above, below) for below, above in itertools.pairwise(rising)]
    verdict: Verdict
    if all(step.low > 1 for step in steps):
        verdict = "reproduced"
    else:
        verdict = "differs" if any(step.high < 1 for step in steps) else "inconclusive"
    first = next(iter(rising))
    found = sorted(rising, key=lambda series: samples.ratio(column, series, first).value)
    measured = " < ".join(rising[series] for series in found)
    return Claim(text, " < ".join(rising.values()), measured, verdict, note)


def needs_hardware(text: str, paper: str, device: str) -> Claim:
    return Claim(text, paper, f"needs {device}", "needs-hardware")


def unless_emulated(samples: Samples, device: str, claim: Claim) -> Claim:
    """For a claim about speed, which CPU emulation distorts. Samples must name their `fidelity`."""
    if "emulated" not in samples.distinct("fidelity"):
        return claim
    note = f"Under emulation, which leaves this ratio meaningless: {claim.measured}."
    return replace(needs_hardware(claim.text, claim.paper, device), note=note)


def only_on_hardware(samples: Samples, device: str, claim: Claim) -> Claim:
    """For a claim about `device` itself, for which nothing can stand in.

    Samples name their `fidelity` if they were taken on such a device or on a stand-in.
    """
    fidelities = {sample.get("fidelity") for sample in samples}
    if fidelities == {"hardware"}:
        return claim
    if "emulated" in fidelities:
        return unless_emulated(samples, device, claim)
    note = f"With a stand-in for the device: {claim.measured}." if "software" in fidelities else ""
    return replace(needs_hardware(claim.text, claim.paper, device), note=note)


def not_measured(text: str, paper: str, reason: str) -> Claim:
    return Claim(text, paper, "not measured", "inconclusive", reason)
