"""Finds the experiments: every module with an `EXPERIMENT`, in the packages that register."""

import importlib
import pkgutil
import re
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points

from offpath.errors import UsageError
from offpath.lab.experiment import Experiment


def _discover() -> Iterator[Experiment]:
    for entry in entry_points(group="offpath.experiments"):
        package = entry.load()
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if experiment := getattr(importlib.import_module(found.name), "EXPERIMENT", None):
                yield experiment


def _natural(id_: str) -> str:
    """Sorts fig9 before fig10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(4), id_)


def select(names: Sequence[str]) -> list[Experiment]:
    """The experiments that `names` stand for. Each is an id, a paper or `all`."""
    known = sorted(_discover(), key=lambda experiment: _natural(experiment.id))
    chosen: dict[str, Experiment] = {}
    for name in names:
        wanted = name.strip().rstrip("/").lower()
        matches = {it.id: it for it in known if wanted in {"all", it.id, it.id.split("/")[0]}}
        if not matches:
            ids = ", ".join(experiment.id for experiment in known)
            raise UsageError(f"there is no experiment {name!r}; there are {ids}")
        chosen |= matches
    return list(chosen.values())
