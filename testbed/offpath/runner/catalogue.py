"""Finds the experiments: every module with an `EXPERIMENT`, in the packages that register."""

import difflib
import importlib
import pkgutil
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from offpath import apps
from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.lab.experiment import Experiment
from offpath.results.store import ID
from offpath.runner import sources

#: The experiments that no paper has.
OURS = "offpath"


def _discover() -> Iterator[Experiment]:
    for entry in entry_points(group="offpath.experiments"):
        package = entry.load()
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if experiment := getattr(importlib.import_module(found.name), "EXPERIMENT", None):
                yield experiment


def _natural(id_: str) -> str:
    """Sorts fig9 before fig10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(4), id_)


def _load(file: Path, known: Sequence[Experiment]) -> Experiment:
    """A user's own."""
    if not file.is_file():
        raise UsageError(f"there is no experiment file {file}")
    # It need not say what it needs of ours.
    prerequisites.provide("stack", "tools")
    # It may import its neighbours.
    sys.path.append(str(file.parent.absolute()))
    try:
        with apps.noting() as manifests:
            experiment = runpy.run_path(str(file), run_name=file.stem).get("EXPERIMENT")
    except SyntaxError as error:
        raise UsageError(f"{error.filename}:{error.lineno}: {error.msg}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = "".join([f":{it.lineno}" for it in frames if it.filename == str(file)][-1:])
        raise UsageError(f"{file}{lines}: {type(error).__name__}: {error}") from error
    if not isinstance(experiment, Experiment):
        raise UsageError(f"{file} must set EXPERIMENT to an `offpath.lab.Experiment`")
    if not ID.fullmatch(experiment.id):
        cause = "is two names of letters, digits, `-` and `_`, such as mine/echo"
        raise UsageError(f"{file}: an id {cause}, not {experiment.id!r}")
    if experiment.id.lower() in {it.id.lower() for it in known}:
        raise UsageError(f"{file}: the id {experiment.id} is taken; give it another")
    return replace(experiment, files=sources.read(file.absolute()) | manifests)


def _names(experiment: Experiment) -> set[str]:
    """`all` is the papers' figures."""
    group = experiment.id.partition("/")[0]
    return {experiment.id, group, group if group == OURS else "all"}


def everything(files: Sequence[Path] = ()) -> list[Experiment]:
    return select(["all", OURS, *map(str, files)])


def select(names: Sequence[str]) -> list[Experiment]:
    """The experiments that `names` stand for. Each is an id, a paper, `all` or a `.py` file."""
    known = sorted(_discover(), key=lambda experiment: _natural(experiment.id))
    chosen: dict[str, Experiment] = {}
    for name in dict.fromkeys(names):
        if name.lower().endswith(".py"):
            experiment = _load(Path(name), [*known, *chosen.values()])
            chosen[experiment.id] = experiment
            continue
        wanted = name.strip().rstrip("/").lower()
        matches = {it.id: it for it in known if wanted in _names(it)}
        if not matches:
            near = difflib.get_close_matches(
                wanted, {word for it in known for word in _names(it)}, 1
            )
            near = [it.id for it in known if it.id.endswith(f"/{wanted}")] or near
            cure = f"did you mean {' or '.join(near)}?" if near else "`offpath list` shows them"
            raise UsageError(f"there is no experiment {name!r}; {cure}")
        chosen |= matches
    return list(chosen.values())
