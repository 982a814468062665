"""An experiment says what to measure, what its paper claims and how to draw it."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from offpath.lab.disturbance import Watch
from offpath.results import Figure
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples
from offpath.targets import Target
from offpath.targets.target import Fidelity


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class Lab:
    """What an experiment measures with."""

    target: Target
    parameters: Mapping[str, Any]
    seed: int
    #: Told how many points are done, and how many there are.
    on_progress: Callable[[int, int], None]
    #: The report's list of series that are not measured. Add those that this target cannot run.
    missing: dict[str, str] = field(default_factory=dict)
    #: The names of the axes that `sweep` has been given.
    swept: set[str] = field(default_factory=set)
    #: Under `afresh`, the one repeat that this deployment is for.
    repeat: int | None = None
    watch: Watch = field(default_factory=Watch)

    def adapted(self) -> "Lab":
        """Emulation is a hundred times slower, so there the parameters in `emulated` prevail."""
        if self.target.fidelity != "emulated":
            return self
        return replace(self, parameters={**self.parameters, **self.parameters.get("emulated", {})})

    def sweep(self, **axes: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """Every combination of `axes`, `repeats` times over, each with its `repeat`.

        Each repeat visits all combinations. Those that differ only in the last axis, which should
        be the one to compare, come one after another, so that a machine's drift hits them alike.
        Both orders are shuffled anew each time. Under `afresh` it visits only that one repeat's.
        """
        self.swept.update(axes)
        shuffle = random.Random(self.seed).sample
        *outer, inner = map(list, axes.values())
        blocks = list(itertools.product(*outer))
        points = [
            {**dict(zip(axes, [*block, last], strict=True)), "repeat": repeat}
            for repeat in range(self.parameters["repeats"])
            for block in shuffle(blocks, len(blocks))
            for last in shuffle(inner, len(inner))
        ]
        for done, point in enumerate(points):
            if self.repeat in {None, point["repeat"]}:
                self.on_progress(done, len(points))
                yield point
        if self.repeat in {None, self.parameters["repeats"] - 1}:
            self.on_progress(len(points), len(points))


Measure = Callable[[Lab], Iterable[Sample]]


def numbered(samples: Iterable[Sample], repeat: int) -> Iterator[Sample]:
    """Gives those that have no `repeat` this one."""
    for sample in samples:
        yield sample if "repeat" in sample else {**sample, "repeat": repeat}


def afresh(measure: Measure) -> Measure:
    """Makes `measure` set everything up anew for each repeat, in a session of its own.

    A deployment keeps its luck, such as where its memory lies and which cores its processes share,
    for as long as it runs. Repeats within one would give an interval that leaves that out.
    """

    def each_repeat(lab: Lab) -> Iterator[Sample]:
        lab = lab.adapted()
        if lab.repeat is not None:
            yield from measure(lab)
            return
        for repeat in range(lab.parameters["repeats"]):
            with lab.target.afresh(lab.target.logs / f"repeat-{repeat}") as target:
                samples = measure(replace(lab, target=target, repeat=repeat))
                yield from lab.watch.over(target, numbered(samples, repeat))

    return each_repeat


@dataclass(frozen=True, kw_only=True)
class Experiment:
    #: `paper/figure`.
    id: str
    title: str = ""
    #: The paper, as a published work, and the section.
    source: str = ""
    #: How it is measured here, for the report.
    method: str = ""
    #: Programs that the target must have.
    needs: Sequence[str] = ()
    #: Those that the machine which runs `offpath` must have, such as a compiler.
    needs_here: Sequence[str] = ()
    #: The parts of `offpath setup` that it needs on the vm target.
    vm_parts: Sequence[str] = ()
    #: The names of the targets that it can run on.
    targets: Sequence[str] = ("local", "inventory")
    #: Whether it has no use for an inventory's machines, as one that is `simulated` never has.
    stays_here: bool = False
    #: In place of the target's, for one that measures a model.
    fidelity: Fidelity | None = None
    #: It has five `repeats` unless these say otherwise.
    parameters: Mapping[str, Any] = field(default_factory=dict)
    #: What `--quick` changes in `parameters`.
    quick: Mapping[str, Any] = field(default_factory=dict)
    #: The paper's series that are not measured, each with the reason.
    missing: Mapping[str, str] = field(default_factory=dict)
    #: For dashboards and `compare`, with their labels: the columns that say where a sample was
    #: taken, the figure's x first. Text columns, `series` and the axes of a sweep always count.
    axes: Mapping[str, str] = field(default_factory=dict)
    #: Likewise what was measured, the headline first. If none is named, every other number.
    measures: Mapping[str, str] = field(default_factory=dict)
    measure: Measure
    judge: Callable[[Samples], Iterable[Finding]] = lambda _: ()
    #: With none, the figure and the table follow from its axes and measures.
    plot: Callable[[Samples], Figure] | None = None
    #: What the figure shows. `plots` and `curves` add what their points and bars are.
    caption: str = ""
    #: Where the paper can be read.
    link: str = ""
    #: Raise it when the samples change their columns or their meaning. Results of another revision
    #: are then not judged again.
    revision: int = 1
    #: For a user's own, its file and what that read, as they were when it was loaded.
    files: Mapping[Path, bytes] = field(default_factory=dict)
    tabulate: Callable[[Samples], Table] | None = None

    def parameters_for(self, quick: bool) -> dict[str, Any]:
        usual = {} if "repeats" in self.parameters else {"repeats": 2 if quick else 5}
        return {**self.parameters, **usual, **(self.quick if quick else {})}
