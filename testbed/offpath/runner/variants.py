"""An experiment under each of the values that `--set` gives a manifest's keys."""

import itertools
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from offpath.base.errors import UsageError
from offpath.lab.experiment import Experiment, Lab, numbered
from offpath.results.samples import Sample


def of(parameters: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {key: values for key, values in parameters.items() if is_manifest_key(key)}


def is_manifest_key(key: str) -> bool:
    table, dot, _ = key.partition(".")
    return bool(dot) and table in {
        "network",
        "gateway",
        "lambdas",
        "tenants",
        "functions",
        "routes",
    }


def compared(parameters: Mapping[str, Any]) -> list[str]:
    """The keys that have several values, and so make series."""
    return [key for key, values in of(parameters).items() if len(values) > 1]


def _cell(value: Any) -> Any:
    return value if type(value) in {int, float} else str(value)


def measure(experiment: Experiment, lab: Lab) -> Iterator[Sample]:
    """Each repeat deploys every variant anew, and they take turns in shuffled order."""
    given, keys = of(lab.parameters), compared(lab.parameters)
    variants = [dict(zip(given, it, strict=True)) for it in itertools.product(*given.values())]
    lab.target.settings = variants[0]
    if not keys:
        yield from numbered(experiment.measure(lab), 0)
    lab.swept.update(keys)
    repeats, shuffle = (
        lab.adapted().parameters["repeats"] * bool(keys),
        random.Random(lab.seed).sample,
    )
    turns = [(repeat, it) for repeat in range(repeats) for it in shuffle(variants, len(variants))]
    for done, (repeat, variant) in enumerate(turns):
        lab.on_progress(done, len(turns))
        lab.target.settings = variant
        with lab.target.afresh(
            lab.target.logs / f"repeat-{repeat}.{variants.index(variant)}"
        ) as target:
            own = replace(lab, target=target, repeat=repeat, on_progress=lambda *_: None)
            for sample in lab.watch.over(target, numbered(experiment.measure(own), repeat)):
                yield {**{key: _cell(variant[key]) for key in keys}, **sample}
        if not lab.target.has_deployed:
            break
    if given and not lab.target.has_deployed:
        raise UsageError(f"it deploys no app, so --set {min(given)} would change nothing")
