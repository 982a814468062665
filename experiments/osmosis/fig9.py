"""Figure 9: WLBVT shares PUs equally, whatever a packet costs, and leaves none idle."""

import statistics
from collections.abc import Iterator

from offpath.lab import Experiment, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.samples import Samples

from . import LINK, PAPER, contention, model

SCHEDULERS = {"rr": "Round robin", "wlbvt": "WLBVT"}


def _end(run: Samples) -> float:
    return float(max(run.distinct("time_us")))


def _congestor_alone(run: Samples) -> float:
    """The part of all PUs that it holds once the victim has finished."""
    idle = {row["time_us"] for row in run.where(series="victim", active=0)} - {_end(run)}
    alone = [row for row in run.where(series="congestor") if row["time_us"] in idle]
    return statistics.fmean(row["pus"] for row in alone) / contention.PUS


def judge(samples: Samples) -> Iterator[Finding]:
    yield claims.ratio(
        "Under WLBVT the congestor holds as many PUs as the victim",
        contention.PUBLISHED["wlbvt"],
        contention.advantage(samples, "wlbvt"),
        "Over the 4 µs windows in which both have work.",
        tolerance=0.05,
    )
    yield claims.within(
        "Once the victim is done, the congestor takes all PUs",
        "work-conserving",
        model.per_repeat(samples.where(scheduler="wlbvt"), _congestor_alone),
        at_least=0.99,
    )
    yield claims.within(
        "WLBVT takes no longer than round robin for the same work",
        "no slowdown",
        model.per_repeat(
            samples, lambda it: _end(it.where(scheduler="wlbvt")) / _end(it.where(scheduler="rr"))
        ),
        at_most=1.01,
        unit="×",
    )
    yield claims.check(
        "Under round robin: the congestor's PUs for each of the victim's",
        contention.advantage(samples, "rr"),
        note="Figure 4 scores this.",
    )
    for scheduler, label in SCHEDULERS.items():
        runs = samples.where(scheduler=scheduler)
        index = model.per_repeat(runs, lambda run: model.mean_fairness(run, "pus"))
        yield claims.check(f"{label}: Jain's index while both have work", index, unit="")


def plot(samples: Samples) -> Figure:
    shares, indices = [], []
    for scheduler, title in SCHEDULERS.items():
        run = samples.where(scheduler=scheduler, repeat=0)
        shares.append(contention.occupancy(title, samples, scheduler))
        indices.append(model.fairness_over_time("", run, "pus"))
    figure = curves.grid([shares, indices], contention.SERIES | model.FAIRNESS)
    for axes in figure.axes:
        axes.set_xlim(0, 1.02 * _end(samples))
    return figure


EXPERIMENT = Experiment(
    id="osmosis/fig9",
    title="PU shares and fairness: round robin against WLBVT",
    source=f"{PAPER}, §6.3.",
    link=LINK,
    method=contention.METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters=contention.PARAMETERS,
    quick=contention.QUICK,
    axes=dict([model.TIME]),
    measures={"pus": "PUs held"},
    measure=lambda lab: contention.measure(lab, SCHEDULERS),
    judge=judge,
    plot=plot,
    caption="The first repeat. Above, the PUs that each tenant holds, with the paper's splits "
    "of 2 to 1 and 1 to 1 as stars. Below, Jain's index of them.",
)
