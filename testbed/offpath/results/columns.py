"""Which columns of an experiment's samples say where each was taken, and which what was found."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from offpath.results.samples import Sample

REPEAT, SERIES, ERRORS = "repeat", "series", "errors"


@dataclass(frozen=True)
class Columns:
    #: With `repeat`, these tell every sample from every other.
    axes: list[str]
    measures: list[str]

    @classmethod
    def of(
        cls, sample: Sample, axes: Iterable[str] = (), measures: Iterable[str] = ()
    ) -> "Columns":
        """Text is always an axis. With no `measures` named, every other number is one."""
        axes, measures = {SERIES, *axes}, list(measures)
        names = [name for name in sample if name != REPEAT]
        located = [it for it in names if it in axes or isinstance(sample[it], str)]
        wanted = dict.fromkeys([*measures, ERRORS] if measures else names)
        return cls(located, [it for it in wanted if it in names and it not in located])

    def numbers(self, sample: Sample) -> Mapping[str, float]:
        """Those of its measures that a sample has."""
        found = {measure: sample.get(measure) for measure in self.measures}
        return {measure: it for measure, it in found.items() if isinstance(it, int | float)}
