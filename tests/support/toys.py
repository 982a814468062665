"""Experiments that take no time, as the files that users write."""

TEMPLATE = """\
import os, random, time
from pathlib import Path

from offpath.lab import Experiment
from offpath.results import claims, plots

NAME, SERIES = {name!r}, {series!r}
HERE = Path(__file__).parent


def measure(lab):
    with (HERE / "began").open("a") as log:
        log.write(NAME + "\\n")
    noise = random.Random(lab.seed)
    for point in lab.sweep(load=lab.parameters["loads"], series=SERIES):
        gain = lab.parameters["gain"] if point["series"] == SERIES[0] else 1
        yield point | {{"kind": "only", "speed": gain * point["load"] * noise.gauss(100, 1)}}
        while (HERE / f"{{NAME}}.stall").exists():
            time.sleep(0.01)
        if (HERE / f"{{NAME}}.fail").exists():
            raise RuntimeError("no luck")


def judge(samples):
    yield claims.ratio(SERIES[0], 2, samples.ratio("speed", *SERIES))
    yield claims.ratio("At 2", 2, samples.where(load=2).ratio("speed", *SERIES))


EXPERIMENT = Experiment(
    id=f"toy/{{NAME}}",
    title=SERIES[0],
    source="",
    method="",
    parameters={{"loads": [1, 2], "gain": 2, "repeats": 6}},
    quick={{"repeats": 2}},
    measure=measure,
    judge=judge,
    plot=lambda samples: plots.line_grid(
        samples,
        x=("load", ""),
        rows={{"speed": ""}},
        columns=("kind", {{"only": ""}}),
        series={{it: it for it in SERIES}},
    ),
)
"""


def write(folder, name, series=("fast", "slow")):
    """It stalls while `NAME.stall` is in the folder, and fails if `NAME.fail` is."""
    file = folder / f"{name}.py"
    file.write_text(TEMPLATE.format(name=name, series=list(series)))
    return file


def began(folder):
    return (folder / "began").read_text().split()
