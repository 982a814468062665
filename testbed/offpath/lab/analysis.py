"""From stored samples to figure, claims and table, for a live run and for `offpath report`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from offpath.lab.experiment import Experiment
from offpath.results import claims, plots, report, store
from offpath.results.samples import Samples

FIGURES = ["figure.svg", "figure.png"]


def analyse(
    experiment: Experiment, samples: Samples, folder: Path, is_custom: bool
) -> dict[str, Any]:
    """Draws the figure, and returns the rest of the result.

    Parameters that the user chose may leave out the very points that a claim or a table is about.
    """
    judged: list[claims.Claim] = []
    table = None
    try:
        judged.extend(experiment.judge(samples))
    except (ArithmeticError, LookupError, ValueError):
        if not is_custom:
            raise
        reason = "They are about points that these parameters leave out."
        judged.append(claims.not_measured("The paper's other claims", "", reason))
    try:
        table = asdict(experiment.tabulate(samples)) if experiment.tabulate else None
    except (ArithmeticError, LookupError, ValueError):
        if not is_custom:
            raise
    plots.save(lambda: experiment.plot(samples), store.partial(folder / "figure"))
    for name in FIGURES:
        store.commit(folder / name)
    return {
        "claims": [asdict(claim) for claim in judged],
        "table": table,
        "samples": len(samples),
        "failed_requests": sum(int(sample.get("errors") or 0) for sample in samples),
    }


def is_custom(run: store.Run, experiment: Experiment) -> bool:
    return not experiment.parameters.keys().isdisjoint(run.manifest.get("settings", {}))


def redraw(run: store.Run, known: Sequence[Experiment]) -> Path:
    """Makes anew from the samples all that can be. Returns the report's path."""
    experiments = {experiment.id: experiment for experiment in known}
    for id_ in filter(run.is_ok, run.ids):
        samples, folder = run.samples(id_), run.directory / id_
        if id_ not in experiments:
            why = "give its file with --experiment to redraw it"
        else:
            try:
                found = analyse(experiments[id_], samples, folder, is_custom(run, experiments[id_]))
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                why = f"its samples do not fit today's definition ({error!r})"
            else:
                store.write_json(folder / store.RESULT, (run.result(id_) or {}) | found)
                continue
        print(f"offpath: {id_} keeps its stored figure and verdicts; {why}", file=sys.stderr)
    return report.write(run)
