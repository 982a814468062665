"""A run as Prometheus series. Each value is written once, when it is known."""

import re
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from offpath.base import discovery
from offpath.results.columns import REPEAT, Columns
from offpath.results.samples import Sample
from offpath.results.store import Run
from offpath.runner.live.sender import Sender

_OURS = {"run", "experiment", "measure"}


def label_of(column: str) -> str:
    """The name of the label that holds an axis."""
    name = re.sub(r"\W", "_", column, flags=re.ASCII)
    return name if name[:1].isalpha() and name not in _OURS else f"axis_{name}"


def _text(value: object) -> str:
    """The same for a live sample as for one that has been through `data.csv`."""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


class Stream:
    def __init__(self, run: Run) -> None:
        self._run, self._sender = f"{run.manifest['started']} {run.directory.name}", Sender()
        revision = run.manifest.get("git_revision") or ""
        self._write("offpath_run_info", 1, {"target": run.manifest["target"], "revision": revision})

    def close(self) -> bool:
        """Returns whether a dashboard has taken everything."""
        return self._sender.close()

    def _write(self, metric: str, value: float, labels: Mapping[str, object]) -> None:
        texts = {name: _text(it) for name, it in labels.items() if it != ""}
        self._sender.take(
            tuple(sorted({**texts, "__name__": metric, "run": self._run}.items())), value
        )

    def sample(self, experiment: str, columns: Columns, sample: Sample) -> None:
        where = {label_of(axis): sample.get(axis, "") for axis in [*columns.axes, REPEAT]}
        for measure, value in columns.numbers(sample).items():
            self._write(
                "offpath_sample", value, {**where, "experiment": experiment, "measure": measure}
            )

    def progress(self, experiment: str, ratio: float) -> None:
        self._write("offpath_experiment_progress_ratio", ratio, {"experiment": experiment})

    def result(self, result: Mapping[str, Any]) -> None:
        named = {"experiment": result["id"]}
        self.progress(result["id"], 1)
        self._write(
            "offpath_experiment_info", 1, named | {it: result[it] for it in ("status", "fidelity")}
        )
        for claim in result["claims"]:
            found = {it: claim[it] for it in ("paper", "measured", "verdict")}
            self._write("offpath_claim_info", 1, {**named, "claim": claim["text"], **found})


def replay(directory: Path) -> bool:
    """Sends a stored run again, dated now. Returns whether a dashboard has taken it."""
    run = Run.open(directory)
    if not discovery.prometheus():
        return False
    with closing(Stream(run)) as stream:
        for id_ in run.ids:
            samples = run.samples(id_)
            columns = run.columns(id_, samples)
            for sample in samples:
                stream.sample(id_, columns, sample)
            if result := run.result(id_):
                stream.result(result)
        return stream.close()
