"""Figures 4 and 9: two tenants on 8 PUs, one of whose packets cost twice as much."""

from collections.abc import Iterable, Iterator

from offpath.lab import Lab, nic
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate
from offpath.results.plots import Published
from offpath.results.samples import Sample, Samples

from . import measures, model, workloads
from .workloads import CONGESTOR, VICTIM

PUS, WIDE = 8, 64
SERIES = {"victim": "Victim", "congestor": "Congestor"}
PARAMETERS = {"packets": 100, "loops": 256, "repeats": 2}
#: The paper's PUs for the congestor for each of the victim's, by scheduler.
PUBLISHED = {"rr": 2, "wlbvt": 1}

METHOD = f"""\
{model.METHOD}

One cluster of 8 PUs. As in the authors' scripts, the two tenants' packets of 128 bytes take turns \
at line rate. Both kernels spin in a loop, the congestor's twice as often."""


def _shares(journeys: list[nic.Journey], start: int, end: int) -> list[float]:
    """The mean PUs that the victim and the congestor hold between those cycles."""
    steps = list(measures.steps(journeys, lambda _: 1))
    return [
        measures.mean(steps, lambda it: it.shares.get(VICTIM, 0), start, end),
        measures.mean(steps, lambda it: it.shares.get(CONGESTOR, 0), start, end),
    ]


def _whole_run(journeys: list[nic.Journey], pus: int) -> dict[str, float]:
    """A tenant contends for as long as it has packets in its queue."""
    emptied = [max(it.scheduled for it in measures.of(own, journeys)) for own in range(2)]
    # The first packets find every PU free.
    victim, congestor = _shares(journeys, min(it.ended for it in journeys), min(emptied))
    done = max(it.ended for it in measures.of(VICTIM, journeys))
    last = max(it.started for it in journeys)
    alone = _shares(journeys, done, last)[CONGESTOR] / pus if done < last else 0
    return {"advantage": congestor / victim, "alone": alone}


def measure(lab: Lab, schedulers: Iterable[str]) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    loops, packets = lab.parameters["loops"], lab.parameters["packets"]
    for point in lab.sweep(scheduler=schedulers):
        hardware, repeat = {"clusters": 1, "scheduler": point["scheduler"]}, point["repeat"]
        wide = hardware | {"pus_per_cluster": WIDE, "l1_memory": "2 MiB"}
        journeys = simulator.journeys(
            repeat, workloads.spinners(loops, packets * WIDE // PUS), wide
        )
        whole = {"wide_advantage": _whole_run(journeys, WIDE)["advantage"]}
        workload = workloads.spinners(loops, packets)
        reports = simulator.replay(repeat, workload, nic=hardware, window=500)
        whole |= _whole_run(simulator.last_journeys(), PUS)
        yield from (point | row | whole for row in model.timeline(reports))


def of_run(samples: Samples, scheduler: str, column: str = "advantage") -> Estimate:
    """By default the congestor's PUs for each of the victim's, while both have a backlog."""
    return model.per_repeat(samples.where(scheduler=scheduler), lambda it: it.distinct(column)[0])


def occupancy(title: str, samples: Samples, scheduler: str) -> Curves:
    """Of the first repeat."""
    run, victim = samples.where(scheduler=scheduler, repeat=0), PUS / (1 + PUBLISHED[scheduler])
    times = list(model.contended(run))
    shares = {"victim": (victim, len(times) // 3), "congestor": (PUS - victim, len(times) // 2)}
    paper = [Published(name, times[at], pus) for name, (pus, at) in shares.items() if times]
    return Curves(title, run, model.TIME, ("pus", "PUs held"), top=PUS + 0.5, paper=paper)
