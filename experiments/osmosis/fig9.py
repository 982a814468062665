"""Figure 9: WLBVT shares PUs equally, whatever a packet costs, and leaves none idle."""

import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, nic
from offpath.results import claims, curves
from offpath.results.claims import Claim
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate
from offpath.results.samples import Samples

from . import PAPER, contention, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCHEDULERS = {"rr": "Round robin", "wlbvt": "WLBVT"}


def _fairness(samples: Samples) -> Estimate:
    return model.per_repeat(samples, lambda run: model.mean_fairness(run, "pus"))


def _end(run: Samples) -> float:
    return float(max(run.distinct("time_us")))


def _congestor_alone(run: Samples) -> float:
    """The part of all PUs that it holds once the victim has finished."""
    idle = {row["time_us"] for row in run.where(series="victim", active=0)} - {_end(run)}
    alone = [row for row in run.where(series="congestor") if row["time_us"] in idle]
    return statistics.fmean(row["pus"] for row in alone) / contention.PUS


def judge(samples: Samples) -> Iterator[Claim]:
    wlbvt, rr = samples.where(scheduler="wlbvt"), samples.where(scheduler="rr")
    yield contention.twice_the_pus(samples)
    yield claims.within(
        "WLBVT splits the PUs equally: Jain's index",
        "equal shares",
        _fairness(wlbvt),
        at_least=0.99,
        note="The mean over the 4 µs windows in which both have work. Round robin's is "
        f"{_fairness(rr).value:.3f}.",
    )
    yield claims.within(
        "Once the victim is done, the congestor takes all PUs",
        "work-conserving",
        model.per_repeat(wlbvt, _congestor_alone),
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


def plot(samples: Samples) -> "Figure":
    shares, indices = [], []
    for scheduler, title in SCHEDULERS.items():
        run = samples.where(scheduler=scheduler, repeat=0)
        points = model.fairness(run, "pus").items()
        both = Samples({"series": "both", "time_us": time, "jain": it} for time, it in points)
        shares.append(contention.occupancy(title, run))
        indices.append(Curves("", both, model.TIME, ("jain", "Jain's index"), top=1.05))
    figure = curves.grid([shares, indices], {**contention.SERIES, "both": "While both have work"})
    for axes in figure.axes:
        axes.set_xlim(0, 1.02 * _end(samples))
    return figure


EXPERIMENT = Experiment(
    id="osmosis/fig9",
    title="PU shares and fairness: round robin against WLBVT",
    source=f"{PAPER}, §6.3.",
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
)
