"""The series on SK_MSG, which only a privileged user can run."""

import json
from collections.abc import Mapping

from offpath.lab import Lab
from offpath.results.samples import Samples
from offpath.targets import Place

#: The channel's name in a manifest, and its series' name in the samples.
SK_MSG = "sk-msg"


def runnable(lab: Lab, series: Mapping[str, str]) -> list[str]:
    """The names in `series`, less SK_MSG if the target refuses it. The report then says why."""
    if reason := json.loads(lab.target.run(["offpathd", "probe"], place=Place(0)))["sk_msg"]:
        lab.missing[series[SK_MSG]] = f"{reason}."
    return [name for name in series if name != SK_MSG or not reason]


def measured(samples: Samples, series: Mapping[str, str]) -> dict[str, str]:
    return {name: label for name, label in series.items() if samples.where(series=name)}
