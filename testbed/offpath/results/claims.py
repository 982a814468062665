"""A paper's claims, and their verdicts. Verdicts are computed here and nowhere written by hand.

A `Claim` is the paper's own: its quantity, its series and its value, counted once. Whatever else an
experiment finds, and whatever holds by construction, is a `Check`, which is not scored.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Samples

Verdict = Literal["reproduced", "same-direction", "differs", "inconclusive", "needs-hardware"]
Span = tuple[float, float]

#: Stored with each result. Raise it when the same samples could get another verdict.
RULE = 2
#: A band reaches no further than this factor from the paper's ratio,
SLACK = 1.25
#: and no further than this share of the effect's logarithm, which binds for ratios near 1.
EFFECT_SLACK = 0.25
#: A smaller share of the paper's effect does not count as its direction.
LEAST_EFFECT = 0.1

MEANINGS: Mapping[Verdict, str] = {
    "reproduced": (
        "The estimate is in the band around the paper's value, and its interval is narrow enough "
        "to say so. A claim in words states its own bounds."
    ),
    "same-direction": "At least a tenth of the effect is shown, but not the paper's size.",
    "differs": "The paper's value is ruled out, and the effect is tiny, absent or reversed.",
    "inconclusive": "The samples neither show the effect nor rule it out, or there are none.",
    "needs-hardware": "It is about the device that is named, which the run did not have.",
}


@dataclass(frozen=True)
class Ratio:
    """The numbers behind a claim that one thing is some times another."""

    paper: Span
    band: Span
    here: Estimate


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str
    measured: str
    verdict: Verdict
    #: What a reader must know to interpret it.
    note: str = ""
    ratio: Ratio | None = None


@dataclass(frozen=True)
class Check:
    text: str
    measured: str
    note: str = ""
    #: None where nothing was expected.
    holds: bool | None = None


Finding = Claim | Check
Judge = Callable[[Samples], Iterable[Finding]]


def band(paper: float | Span) -> Span:
    """The ratios that count as the paper's ratio, or as its range of them."""
    if isinstance(paper, tuple):
        low, high = band(math.sqrt(paper[0] * paper[1]))
        return min(paper[0], low), max(paper[1], high)
    reach = min(SLACK, max(paper, 1 / paper) ** EFFECT_SLACK)
    return paper / reach, paper * reach


def _verdict(paper: Span, band: Span, here: Estimate) -> Verdict:
    (least, most), (low, high) = paper, band
    if least <= 1 <= most:
        if least <= here.low and here.high <= most:
            return "reproduced"
    elif here.low > 1 if least > 1 else here.high < 1:
        if low <= here.value <= high and low / SLACK <= here.low and here.high <= high * SLACK:
            return "reproduced"
        if math.log(here.value) / math.log(least if least > 1 else most) >= LEAST_EFFECT:
            return "same-direction"
    return "differs" if here.high < low or here.low > high else "inconclusive"


def _times(span: Span) -> str:
    least, most = (
        text.rstrip("0").rstrip(".") if "." in text else text for text in map(significant, span)
    )
    return f"{least}×" if least == most else f"{least}–{most}×"


def ratio(
    text: str, paper: float | Span, here: Estimate, note: str = "", tolerance: float | None = None
) -> Claim:
    """A claim that one thing is `paper` times another, as one value or a range.

    A `tolerance` narrows the band. For a claim of no difference, `paper=1`, it gives the bounds.
    """
    span = (min(paper), max(paper)) if isinstance(paper, tuple) else (paper, paper)
    stated, (low, high), judged_by = _times(span), band(span), span
    if tolerance is not None:
        stated += f", taken to ±{tolerance:.0%}"
        bounds = span[0] * (1 - tolerance), span[1] * (1 + tolerance)
        if span == (1, 1):
            judged_by = low, high = bounds
        low, high = max(low, bounds[0]), min(high, bounds[1])
    verdict = _verdict(judged_by, (low, high), here)
    return Claim(text, stated, here.describe("×"), verdict, note, Ratio(span, (low, high), here))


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


def not_measured(text: str, paper: str, reason: str) -> Claim:
    return Claim(text, paper, "not measured", "inconclusive", reason)


def needs_hardware(text: str, paper: str, device: str) -> Claim:
    """For a claim about a device for which there is not even a stand-in."""
    return Claim(text, paper, f"needs {device}", "needs-hardware")


def stood_in(claim: Claim, device: str, by: str = "a stand-in") -> Claim:
    """`claim` is about `device`, and was measured `by` something else, such as "rings"."""
    note = f"With {by}: {claim.measured}. {claim.note}".strip()
    return replace(claim, measured=f"needs {device}", verdict="needs-hardware", note=note)


def unless_emulated(samples: Samples, device: str, claim: Claim) -> Claim:
    """For a claim about time, which CPU emulation distorts. Samples must name their `fidelity`."""
    if all(sample.get("fidelity") != "emulated" for sample in samples):
        return claim
    return stood_in(claim, device, "emulated CPUs, whose times mean nothing")


def about_time(judge: Judge) -> Judge:
    """Puts every claim of a judge through `unless_emulated`."""

    def careful(samples: Samples) -> Iterator[Finding]:
        for it in judge(samples):
            if isinstance(it, Claim) and it.verdict != "needs-hardware":
                yield unless_emulated(samples, "real CPUs", it)
            else:
                yield it

    return careful


def only_on_hardware(samples: Samples, device: str, claim: Claim, by: str = "a stand-in") -> Claim:
    """For a claim about `device` itself. Samples taken on it have the `fidelity` `hardware`."""
    fidelities = {sample.get("fidelity") for sample in samples}
    if fidelities == {"hardware"}:
        return claim
    if "emulated" in fidelities:
        return stood_in(claim, device, "emulated CPUs, whose times mean nothing")
    return stood_in(claim, device, by)


def check(
    text: str, here: Estimate | str, unit: str = "×", note: str = "", holds: bool | None = None
) -> Check:
    """A finding of our own, or one that holds by construction."""
    return Check(text, here if isinstance(here, str) else here.describe(unit), note, holds)
