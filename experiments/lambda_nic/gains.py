"""How many times better the lambdas are than a baseline, and the paper's claims of that."""

from collections.abc import Iterator, Mapping, Sequence

from offpath.results import claims, estimates
from offpath.results.claims import Check, Claim, Span
from offpath.results.samples import Samples

#: For each point that a sentence of the paper covers, its label and its gain in each repeat.
Points = Mapping[str, Sequence[float]]


def over(baseline: str, samples: Samples, column: str) -> list[float]:
    """The gain in each repeat, at a rate or else at a time."""
    top, bottom = ("lambda", baseline) if column == "rps" else (baseline, "lambda")
    return samples.ratios(column, top, bottom)


def _listed(points: Points) -> str:
    each = (
        f"{label}: {estimates.geometric_mean(it).describe('×')}" for label, it in points.items()
    )
    return "; ".join(each)


def claim(text: str, paper: Span, points: Points, note: str = "") -> Claim:
    """A sentence that gives one value or range for several points is judged by the furthest.

    An average could land in the paper's range with every point outside it.
    """
    least, most = (estimates.extreme(pick, list(points.values())) for pick in (min, max))
    furthest = least if paper[0] / least.value >= most.value / paper[1] else most
    note = f"Judged by the point that is furthest from the paper. {_listed(points)}. {note}"
    return claims.ratio(text, paper, furthest, note.strip())


def over_native(parts: Mapping[str, Samples], column: str, quantity: str) -> Iterator[Check]:
    """What is left of the gain once the baseline is neither in Python nor on many threads."""
    for label, samples in parts.items():
        gain = estimates.geometric_mean(over("native", samples, column))
        yield claims.check(f"{label}: gain in {quantity} over the native service", gain)
