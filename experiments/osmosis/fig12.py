"""Figure 12: fairness and flow completion times in a compute mix and an IO mix."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, measures, model, workloads

SETUPS = {"reference": model.MIX_REFERENCE, "osmosis": model.osmosis()}
TITLES = {"reference": "No management", "osmosis": "OSMOSIS"}
#: What each mix contends for.
SHARES = {"compute": "PUs held", "io": "IO (Gbit/s)"}
WINDOWS = 60
UNFRAGMENTED = {"fragmentation": "none"}

METHOD = f"""\
{model.METHOD}

{workloads.MIX_METHOD}

As in their scripts, a running kernel counts as one PU, or as its packet's bits over its time, and \
twice that for a read. Fairness is Jain's index of those shares among the tenants with a backlog, \
or 1 if there is none, averaged over every cycle of the run."""


SPREAD = "The interval is over draws of the trace, of which the paper has one."


def share(mix: str, journey: nic.Journey) -> float:
    if mix == "compute":
        return 1
    is_read = list(workloads.MIXES[mix].values())[journey.tenant] == "io-read"
    return 8 * journey.size * (1 + is_read) / (journey.ended - journey.started)


def _rows(mix: str, journeys: list[nic.Journey]) -> Iterator[Sample]:
    timeline = list(measures.steps(journeys, partial(share, mix)))
    fairness, first, last = measures.mean_fairness(timeline), timeline[0].start, timeline[-1].end
    edges = [first + (last - first) * it // WINDOWS for it in range(WINDOWS + 1)]
    for tenant, name in enumerate(workloads.MIXES[mix]):
        finish = max(it.ended for it in measures.of(tenant, journeys)) - first

        def own(step: measures.Step, tenant: int = tenant) -> float:
            return step.shares.get(tenant, 0)

        for window in itertools.pairwise(edges):
            yield {
                "series": name,
                "time_us": (window[1] - first) / 1000,
                "share": measures.mean(timeline, own, *window),
                "jain": measures.mean(timeline, lambda it: it.fairness, *window),
                "fairness": fairness,
                "finish_us": finish / 1000,
            }


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(mix=SHARES, setup=SETUPS):
        mix, repeat = point["mix"], point["repeat"]
        workload = workloads.mix(mix, lab.seed * 1000 + repeat, lab.parameters["packets"])
        journeys = simulator.journeys(repeat, workload, SETUPS[point["setup"]])
        whole = simulator.journeys(repeat, workload, SETUPS[point["setup"]] | UNFRAGMENTED)
        first = min(it.scheduled for it in whole)
        ends = {
            name: max(it.ended for it in measures.of(tenant, whole)) - first
            for tenant, name in enumerate(workloads.MIXES[mix])
        }
        for row in _rows(mix, journeys):
            yield point | {**row, "unfragmented_us": ends[row["series"]] / 1000}


def _whole(samples: Samples, mix: str) -> Samples:
    """One row for each tenant of each run."""
    return Samples(
        next(iter(it)) for it in samples.where(mix=mix).split("setup", "series", "repeat")
    )


def _gain(runs: Samples) -> Estimate:
    return model.per_repeat(
        runs,
        lambda it: (
            it.where(setup="osmosis").distinct("fairness")[0]
            / it.where(setup="reference").distinct("fairness")[0]
        ),
    )


def _finish(
    pick: Callable[[Iterable[float]], float], runs: Samples, column: str = "finish_us"
) -> Estimate:
    """A flow's completion time under OSMOSIS over that with no management, of the one picked."""
    return runs.extreme_ratio(pick, column, "osmosis", "reference", over=["series"], by="setup")


def judge(samples: Samples) -> Iterator[Finding]:
    compute, io = (_whole(samples, it) for it in SHARES)
    whole = _finish(max, io, "unfragmented_us").value
    yield claims.ratio("The compute mix is fairer", 1.47, _gain(compute), SPREAD)
    text = "In the compute mix a flow takes less time, at best"
    yield claims.ratio(text, 1 - 0.39, _finish(min, compute), model.NO_CAUSE)
    # As a ratio of 1.03, a loss of any size would count as the paper's direction.
    yield claims.ratio(
        "The Histogram congestor's flow takes hardly longer",
        1,
        _finish(max, compute.where(series="histogram-congestor")),
        "The paper's takes 3% longer. Ours differs by more than that from one draw to the next.",
        tolerance=0.04,
    )
    yield claims.ratio("The IO mix is fairer", 1.83, _gain(io), SPREAD)
    text = "In the IO mix a flow takes less time, at best"
    yield claims.ratio(text, 1 - 0.63, _finish(min, io), model.NO_CAUSE)
    yield claims.within(
        "In the IO mix every flow takes less time",
        "reduced for all tenants",
        _finish(max, io),
        at_most=1,
        unit="×",
        note="The flow that fares worst, which is the read congestor's. It gives up PUs to the "
        f"others, and pays for fragments: without those it takes {whole:.2f}× as long.",
    )


def plot(samples: Samples) -> Figure:
    columns = []
    for mix, name in {"compute": "Compute", "io": "IO"}.items():
        runs = samples.where(mix=mix, repeat=0)
        one = runs.where(series=next(iter(workloads.MIXES[mix])))
        means = " and ".join(f"{one.where(setup=it).distinct('fairness')[0]:.2f}" for it in SETUPS)
        indices = Samples({**it, "series": it["setup"]} for it in one)
        top, y = 1.05 * max(runs.distinct("share")), ("share", SHARES[mix])
        fairness = Curves(
            f"{name}: {means}", indices, model.TIME, ("jain", "Jain's index"), top=1.05
        )
        shares = [
            Curves(it, runs.where(setup=at), model.TIME, y, top=top) for at, it in TITLES.items()
        ]
        columns.append([fairness, *shares])
    tenants = {it: workloads.label(it) for mix in workloads.MIXES.values() for it in mix}
    figure = curves.grid(list(zip(*columns, strict=True)), TITLES | tenants)
    for mix, axes in zip(itertools.cycle(SHARES), figure.axes):
        axes.set_xlim(0, 1.02 * max(samples.where(mix=mix, repeat=0).distinct("time_us")))
    return figure


def tabulate(samples: Samples) -> Table:
    def finish(tenant: str, setup: str) -> str:
        rows = samples.where(series=tenant, setup=setup).combined("finish_us", max, keeping=[])
        return significant(rows.mean("finish_us").value)

    tenants = [tenant for mix in workloads.MIXES.values() for tenant in mix]
    rows = [[workloads.label(it), *(finish(it, setup) for setup in SETUPS)] for it in tenants]
    return Table("Flow completion time (µs)", ["Tenant", "No management", "OSMOSIS"], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig12",
    title="A compute mix and an IO mix over time",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"packets": 500, "repeats": 15},
    quick={"repeats": 5},
    revision=2,
    axes=dict([model.TIME]),
    measures={"share": "PUs held, or IO (Gbit/s)", "jain": "Jain's index"},
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The first repeat of each mix: Jain's index, with its means without management and "
    "with it in the title, and under that what each tenant gets.",
    tabulate=tabulate,
)
