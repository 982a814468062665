"""The files that Prometheus and Grafana start from."""

import json
from collections.abc import Sequence
from pathlib import Path

from offpath import installation
from offpath.base.errors import UsageError
from offpath.dashboard import papers
from offpath.dashboard.variables import Json
from offpath.lab.experiment import Experiment
from offpath.results import store
from offpath.runner import catalogue


def sources() -> Path:
    return installation.root() / "dashboards"


def dashboards(experiments: Sequence[Experiment]) -> dict[str, Json]:
    """The fixed ones, and one for each paper that `experiments` are of."""
    fixed = {it.stem: store.read_json(it) for it in sorted(sources().glob("json/*.json"))}
    by_paper: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        by_paper.setdefault(experiment.id.partition("/")[0], []).append(experiment)
    return fixed | {
        f"paper-{paper}": papers.dashboard(paper, own, fixed["overview"])
        for paper, own in by_paper.items()
    }


def export(folder: Path, experiment_files: Sequence[Path] = ()) -> None:
    """Writes every dashboard's JSON into a new or empty `folder`."""
    if wrong := [file for file in experiment_files if file.suffix != ".py"]:
        raise UsageError(f"{wrong[0]} is not an experiment file: its name should end in .py")
    found = dashboards(catalogue.everything(experiment_files))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder; name a new one")
    folder.mkdir(parents=True, exist_ok=True)
    for name, dashboard in found.items():
        (folder / f"{name}.json").write_text(json.dumps(dashboard, indent=2) + "\n")
