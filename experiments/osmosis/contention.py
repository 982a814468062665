"""Figures 4 and 9: two tenants on 8 PUs, one of whose packets cost twice as much."""

import statistics
from collections.abc import Iterable, Iterator

from offpath.lab import Lab, nic
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate
from offpath.results.plots import Published
from offpath.results.samples import Sample, Samples

from . import model

PUS = 8
SERIES = {"victim": "Victim", "congestor": "Congestor"}
PARAMETERS = {"packets": 800, "loops": 250, "repeats": 3}
QUICK = {"repeats": 2}
#: The paper's PUs for the congestor for each of the victim's, by scheduler.
PUBLISHED = {"rr": 2, "wlbvt": 1}

METHOD = f"""\
{model.METHOD}

One cluster of 8 PUs. Both kernels spin in a loop, the congestor's twice as often. Each tenant \
sends one burst of 64-byte packets, the congestor 20 µs after the victim."""


def measure(lab: Lab, schedulers: Iterable[str]) -> Iterator[Sample]:
    simulator, loops = nic.Simulator(lab), lab.parameters["loops"]
    burst = {"size": 64, "packets": lab.parameters["packets"]}
    late = {**burst, "start": 20_000}
    tenants = [
        {"name": "victim", "kernel": "spin", "argument": loops, "traffic": burst},
        {"name": "congestor", "kernel": "spin", "argument": 2 * loops, "traffic": late},
    ]
    for point in lab.sweep(scheduler=schedulers):
        hardware = {"clusters": 1, "scheduler": point["scheduler"]}
        reports = simulator.run(point["repeat"], tenants, nic=hardware, window=4000)
        yield from (point | row for row in model.timeline(reports))


def advantage(samples: Samples, scheduler: str) -> Estimate:
    """The congestor's PUs for each of the victim's, while both have work."""

    def of(run: Samples) -> float:
        both = Samples(row for rows in model.contended(run).values() for row in rows)
        held = {it: statistics.fmean(row["pus"] for row in both.where(series=it)) for it in SERIES}
        return held["congestor"] / held["victim"]

    return model.per_repeat(samples.where(scheduler=scheduler), of)


def occupancy(title: str, samples: Samples, scheduler: str) -> Curves:
    """Of the first repeat."""
    run, victim = samples.where(scheduler=scheduler, repeat=0), PUS / (1 + PUBLISHED[scheduler])
    times = list(model.contended(run))
    shares = {"victim": (victim, len(times) // 3), "congestor": (PUS - victim, len(times) // 2)}
    paper = [Published(name, times[at], pus) for name, (pus, at) in shares.items() if times]
    return Curves(title, run, model.TIME, ("pus", "PUs held"), top=PUS + 0.5, paper=paper)
