"""`--set KEY=VALUE`: a user's changes to the parameters of experiments."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from offpath.base.errors import UsageError
from offpath.lab.experiment import Experiment
from offpath.runner import variants


def _parse(text: str) -> Any:
    """TOML, in which a list may lack its brackets and a word its quotes."""
    for attempt in (text, f"[{text}]", text.lower()):
        try:
            return tomllib.loads(f"value = {attempt}")["value"]
        except (tomllib.TOMLDecodeError, RecursionError):
            continue
    words = [word.strip() for word in text.removeprefix("[").removesuffix("]").split(",")]
    return words if len(words) > 1 else words[0]


def _fit(key: str, value: Any, default: Any) -> Any:
    """`value` in the shape of `default`."""
    if isinstance(default, list | tuple):
        values = value if isinstance(value, list) else [value]
        if not values:
            raise UsageError(f"--set {key} needs at least one value")
        return [_fit(key, it, min(default)) for it in values] if default else values
    is_number = type(default) in {int, float}
    if is_number and type(value) in {int, float} and math.isfinite(value):
        if value < 0 <= default or value == 0 < default:
            raise UsageError(f"--set {key} must be above 0, not {value}")
        if key == "repeats" and (type(value) is not int or value < min(default, 2)):
            raise UsageError("--set repeats takes a whole number, and intervals need at least 2")
        return value
    if is_number or type(value) is not type(default):
        raise UsageError(f"--set {key} takes a value like {default!r}, not {value!r}")
    return value


def apply(experiment: Experiment, quick: bool, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters that it runs with. Settings also prevail over those in `emulated`."""
    parameters = experiment.parameters_for(quick)
    own = {key: _fit(key, it, parameters[key]) for key, it in settings.items() if key in parameters}
    if "emulated" in parameters:
        parameters["emulated"] = {**parameters["emulated"], **own}
    return parameters | own | variants.of(settings)


def parse(assignments: Sequence[str], experiments: Sequence[Experiment]) -> dict[str, Any]:
    """Each key must be a manifest's, or a parameter of at least one of `experiments`."""
    known = {key.lower(): key for it in experiments for key in [*it.parameters_for(quick=True)]}
    settings = {}
    for assignment in assignments:
        key, sign, text = (part.strip() for part in assignment.partition("="))
        if not (key and sign and text):
            raise UsageError(f"--set takes KEY=VALUE, such as clients=1,20,60, not {assignment!r}")
        if variants.is_manifest_key(key.lower()):
            # Commas make series, and brackets one value that is a list.
            value = _parse(text)
            is_one = not isinstance(value, list) or (text.startswith("[") and text.count("[") == 1)
            settings[key.lower()] = [value] if is_one else value
            continue
        if key.lower() not in known:
            names = ", ".join(sorted(known.values()))
            cure = f"they have {names}, and a manifest's keys are written as network.scheduler"
            raise UsageError(f"no chosen experiment has the parameter {key!r}; {cure}")
        settings[known[key.lower()]] = _parse(text)
    return settings
