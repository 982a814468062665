"""Runs experiments one after another, into a run directory."""

import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offpath.errors import OffpathError, UsageError
from offpath.lab import catalogue
from offpath.lab.experiment import Experiment, Lab
from offpath.lab.progress import progress
from offpath.results import report, store
from offpath.results.samples import Samples
from offpath.targets import Target


def select(names: Sequence[str], target: type[Target]) -> list[Experiment]:
    """The experiments that `names` stand for, less those that cannot run on `target`."""
    chosen: dict[str, Experiment] = {}
    for name in names:
        found = catalogue.select([name])
        able = {it.id: it for it in found if target.name in it.targets}
        if not able:
            others = " or ".join(sorted({other for it in found for other in it.targets}))
            raise UsageError(
                f"{name} cannot run on the {target.name} target, only on {others}; "
                "choose that with --target"
            )
        chosen |= able
    return list(chosen.values())


def run(
    experiments: Sequence[Experiment],
    target: type[Target],
    out: Path | None,
    quick: bool,
    seed: int,
) -> tuple[Path, bool]:
    """Returns the report's path, and whether every experiment ran to its end."""
    parameters = {experiment.id: experiment.parameters_for(quick) for experiment in experiments}
    directory = store.create(out, target, quick, seed, parameters)
    succeeded = True
    for experiment in experiments:
        result = _run_one(experiment, target, directory, parameters[experiment.id], seed)
        store.write_json(directory / experiment.id / "result.json", result)
        report.write(directory)
        _summarise(result)
        succeeded &= result["status"] == "ok"
    return directory / report.FILE, succeeded


def _run_one(
    experiment: Experiment,
    target: type[Target],
    directory: Path,
    parameters: dict[str, Any],
    seed: int,
) -> dict[str, Any]:
    folder = directory / experiment.id
    (folder / "logs").mkdir(parents=True)
    began = time.monotonic()
    result: dict[str, Any] = {
        "id": experiment.id,
        "status": "ok",
        "fidelity": target.fidelity,
        "claims": [],
        "title": experiment.title,
        "source": experiment.source,
        "method": experiment.method,
        "missing": dict(experiment.missing),
    }
    try:
        with target(folder / "logs") as session:
            if absent := [program for program in experiment.needs if not session.has(program)]:
                reason = f"it needs {' and '.join(absent)}; see `offpath doctor`"
                return {**result, "status": "skipped", "reason": reason}
            with progress(experiment.id) as on_progress:
                lab = Lab(session, parameters, seed, on_progress, result["missing"])
                store.record(folder / "data.csv", experiment.measure(lab))
        result |= _analyse(experiment, folder)
    except Exception as error:
        (folder / "logs/error.log").write_text(traceback.format_exc(), encoding="utf-8")
        reason = str(error) if isinstance(error, OffpathError) else repr(error)
        result |= {"status": "failed", "reason": reason}
    return {**result, "seconds": round(time.monotonic() - began, 1)}


def _analyse(experiment: Experiment, folder: Path) -> dict[str, Any]:
    """Works from the stored samples, so that all that is shown can be derived from them again."""
    from offpath.results import plots

    samples = Samples(store.read_samples(folder / "data.csv"))
    plots.save(lambda: experiment.plot(samples), folder / "figure")
    return {
        "claims": [asdict(claim) for claim in experiment.judge(samples)],
        "table": asdict(experiment.tabulate(samples)) if experiment.tabulate else None,
        "samples": len(samples),
        "failed_requests": sum(int(sample.get("errors", 0)) for sample in samples),
    }


def _summarise(result: dict[str, Any]) -> None:
    lines = [f"{result['id']}: {result['status']}"]
    if "reason" in result:
        lines[0] += f": {result['reason']}"
    if result.get("failed_requests"):
        lines.append(f"  {result['failed_requests']} requests failed and are not counted as served")
    for claim in result["claims"]:
        lines.append(f"  {claim['verdict']:15}{claim['text']}")
        lines.append(f"  {'':15}paper: {claim['paper']}; here: {claim['measured']}")
    print("\n".join(lines), file=sys.stderr, flush=True)
