"""The app's latency as the offered load rises."""

from collections.abc import Iterator
from pathlib import Path

from offpath import apps
from offpath.lab import Experiment, Lab, afresh, open_loop
from offpath.results.samples import Sample

APP = apps.check(Path(__file__).with_name("app.toml"))


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    service = lab.target.deploy("app", APP)
    path, seconds = lab.parameters["path"], lab.parameters["seconds"]
    for point in lab.sweep(rate=lab.parameters["rates"]):
        rate, seed = point["rate"], point["repeat"] + 1
        report = open_loop.load(
            lab.target, service, path, rate, seconds, warm_up=0.2, arrivals="poisson", seed=seed
        )
        yield point | report.as_sample()


EXPERIMENT = Experiment(
    id="study/latency",
    measure=measure,
    parameters={"path": "/", "rates": [250, 500, 1000, 2000], "seconds": 2.0},
    quick={"rates": [250, 1000], "seconds": 0.3},
)
