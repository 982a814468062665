"""What `offpath run` is asked for: a new run, or the rest of an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from offpath import targets
from offpath.base.errors import UsageError
from offpath.lab.experiment import Experiment
from offpath.results import store
from offpath.results.store import Run
from offpath.runner import catalogue, execution, settings

DEFAULT_SEED = 1


@dataclass(frozen=True, kw_only=True)
class Request:
    names: Sequence[str]
    target: str
    out: Path | None
    quick: bool
    seed: int | None
    assignments: Sequence[str]

    def _select(self, names: Sequence[str], target: type[targets.Target]) -> list[Experiment]:
        is_auto = self.target.lower() == "auto" and target is targets.Local
        return execution.select(names, target, or_vm=is_auto)

    def start(self) -> tuple[Path, bool]:
        if not self.names:
            raise UsageError("name what to run, such as nadino/fig16 or all; see `offpath list`")
        target = targets.find(self.target)
        experiments = self._select(self.names, target)
        changes = settings.parse(self.assignments, experiments)
        seed = DEFAULT_SEED if self.seed is None else self.seed
        return execution.run(experiments, target, self.out, self.quick, seed, changes)

    def _target_of(self, run: Run) -> type[targets.Target]:
        """A run never decides which machines are logged in to."""
        if run.manifest["target"] != targets.Remote.name:
            return targets.find(run.manifest["target"])
        target = targets.find(self.target)
        if not target.file:
            file = run.manifest.get("inventory", "an inventory")
            raise UsageError(
                f"the run in {run.directory} began on {file}; give that --target again"
            )
        return target

    def resume(self) -> tuple[Path, bool]:
        """Options that are left out are the run's own, and those that are given must be."""
        directory = self.out or store.latest_directory()
        if self.names and not (directory / store.MANIFEST).exists():
            return self.start()
        run = Run.open(directory)
        manifest = run.manifest
        target = self._target_of(run)
        experiments = self._select(self.names or _unfinished(run), target)
        changes, earlier = (
            settings.parse(self.assignments, experiments),
            manifest.get("settings", {}),
        )
        for option, differs in {
            "--target": not target.file and self.target.lower() not in {"auto", target.name},
            "--quick": self.quick and not manifest["quick"],
            "--seed": self.seed not in {None, manifest["seed"]},
            "--set": any(earlier.get(key) != value for key, value in changes.items()),
        }.items():
            if differs:
                cure = "leave that out to resume it, or give another --out"
                raise UsageError(f"the run in {directory} began without this {option}; {cure}")
        return execution.resume(directory, experiments, target)


def _unfinished(run: Run) -> list[str]:
    """A run never decides which of a user's files is executed."""
    known = {experiment.id for experiment in catalogue.everything()}
    if own := [id_ for id_ in run.ids if id_ not in known and not run.is_ok(id_)]:
        raise UsageError(f"{own[0]} came from a file; name that again, with any others to resume")
    return [id_ for id_ in run.ids if id_ in known]
