"""From stored samples to figure, claims and table, for a live run and for `offpath report`."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from offpath.lab.experiment import Experiment
from offpath.results import claims, defaults, published, report, store, style
from offpath.results.claims import Check, Claim, Finding
from offpath.results.columns import Columns
from offpath.results.samples import Samples
from offpath.runner import variants


def analyse(
    experiment: Experiment, samples: Samples, run: store.Run, columns: Columns
) -> dict[str, Any]:
    """Draws the figure, and returns the rest of the result.

    Parameters that the user chose may leave out the very points that a claim or a table is about.
    """
    folder, parameters = run.directory / experiment.id, run.manifest["parameters"][experiment.id]
    is_custom = not parameters.keys().isdisjoint(run.manifest.get("settings", {}))
    # Its own claims and figure know nothing of series that `--set` has added.
    if variants.compared(parameters):
        experiment = replace(experiment, judge=lambda _: (), plot=None, tabulate=None, caption="")
    view = defaults.View(samples, columns, {**experiment.axes, **experiment.measures})
    plot = experiment.plot or (lambda _: view.plot())
    found: list[Finding] = []
    table = None if experiment.plot else view.table()
    try:
        found.extend(experiment.judge(samples))
    except (ArithmeticError, LookupError, ValueError):
        if not is_custom:
            raise
        reason = "They are about points that these parameters leave out."
        found.append(claims.not_measured("The paper's other claims", "", reason))
    try:
        table = asdict(experiment.tabulate(samples)) if experiment.tabulate else table
    except (ArithmeticError, LookupError, ValueError):
        if not is_custom:
            raise
    judged = [it for it in found if isinstance(it, Claim)]
    drawn = style.save(
        lambda: published.add_ratios(plot(samples), judged),
        store.partial(folder / "figure"),
    )
    for suffix in style.FORMATS:
        store.commit(folder / f"figure.{suffix}")
    return {
        "claims": [asdict(claim) for claim in judged],
        "checks": [asdict(it) for it in found if isinstance(it, Check)],
        "rule": claims.RULE,
        "caption": f"{experiment.caption} {drawn}".strip(),
        "table": table,
        "samples": len(samples),
        "failed_requests": sum(int(sample.get("errors") or 0) for sample in samples),
    }


def _judge_again(run: store.Run, experiment: Experiment, samples: Samples) -> str | None:
    """Returns why it could not, if so."""
    result, folder, why = run.result(experiment.id) or {}, run.directory / experiment.id, None
    result.setdefault("samples_taken", result.get("samples", len(samples)))
    if result.get("revision", 1) != experiment.revision:
        why = "the experiment has changed what it measures"
    else:
        try:
            result |= analyse(experiment, samples, run, run.columns(experiment.id, samples))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            why = f"its samples do not fit today's definition ({error!r})"
    result |= {"link": experiment.link, "redefined": bool(why)}
    store.write_json(folder / store.RESULT, result)
    return why


def redraw(run: store.Run, known: Sequence[Experiment]) -> Path:
    """Makes anew from the samples all that can be. Returns the report's path."""
    experiments = {experiment.id: experiment for experiment in known}
    # All are read first, so that a damaged file leaves the whole run as it was.
    for id_, samples in {it: run.samples(it) for it in filter(run.is_ok, run.ids)}.items():
        if id_ in experiments:
            why = _judge_again(run, experiments[id_], samples)
        else:
            why = "give its file with --experiment to redraw it"
        if why:
            rule = ", judged by an earlier rule" * store.has_earlier_rule(run.result(id_) or {})
            print(
                f"offpath: {id_} keeps its stored figure and verdicts{rule}; {why}", file=sys.stderr
            )
    return report.write(run)
