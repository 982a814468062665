"""Figure 9: WLBVT shares PUs equally, whatever a packet costs, and leaves none idle."""

from collections.abc import Iterator

from offpath.lab import Experiment, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.samples import Samples, titles

from . import LINK, PAPER, contention, model

SCHEDULERS = {"rr": "Round robin", "wlbvt": "WLBVT"}


def _end(run: Samples) -> float:
    return float(max(run.distinct("time_us")))


def judge(samples: Samples) -> Iterator[Finding]:
    wide = contention.of_run(samples, "wlbvt", "wide_advantage")
    yield claims.ratio(
        "Under WLBVT the congestor holds as many PUs as the victim",
        contention.PUBLISHED["wlbvt"],
        contention.of_run(samples, "wlbvt"),
        "PsPIN's scheduler also counts the two packets that wait for a PU as running, and those "
        "are more often the victim's. Among more PUs they matter less: with "
        f"{contention.WIDE} the ratio is {wide.value:.2f}.",
        tolerance=0.05,
    )
    yield claims.within(
        "Once the victim is done, the congestor takes all PUs",
        "work-conserving",
        contention.of_run(samples, "wlbvt", "alone"),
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
        contention.of_run(samples, "rr"),
        note="Figure 4 scores this.",
    )
    for scheduler, label in titles(samples, "scheduler", SCHEDULERS).items():
        runs = samples.where(scheduler=scheduler)
        index = model.per_repeat(runs, lambda run: model.mean_fairness(run, "pus"))
        yield claims.check(f"{label}: Jain's index while both have work", index, unit="")


def plot(samples: Samples) -> Figure:
    shares, indices = [], []
    for scheduler, title in titles(samples, "scheduler", SCHEDULERS).items():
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
    parameters={**contention.PARAMETERS, "schedulers": list(SCHEDULERS)},
    revision=2,
    axes=dict([model.TIME]),
    measures={"pus": "PUs held"},
    measure=lambda lab: contention.measure(lab, lab.parameters["schedulers"]),
    judge=judge,
    plot=plot,
    caption="The first repeat. Above, the PUs that each tenant holds, with the paper's splits "
    "of 2 to 1 and 1 to 1 as stars. Below, Jain's index of them.",
)
