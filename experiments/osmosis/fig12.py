"""Figure 12: fairness and flow completion times in a compute mix and an IO mix."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, mixtures, model

SETUPS = {"reference": model.REFERENCE, "osmosis": model.osmosis()}
TITLES = {"reference": "no management", "osmosis": "OSMOSIS"}
#: What each mix contends for.
RESOURCES = {"compute": ("pus", "PUs held"), "io": ("io_gbps", "IO (Gbit/s)")}
TURNS = (
    "WRR takes turns by transactions, and a congestor's fragment of 512 bytes is five of a "
    "victim's transfers. The engines are contended only until the read congestor is done."
)
UNKNOWN = "It depends on the flows' lengths and rates, which the paper does not give."
ZERO_SUM = (
    "Unmanaged, a congestor takes more than its share and is done early. The model loses no "
    "capacity to blocking, so one flow's gain is another's loss."
)

METHOD = f"""\
{mixtures.METHOD} Here all four start together, have a quarter of the ingress link, and have the \
same amount of data to process.

Fairness is Jain's index of PU time, or of bytes moved, among the tenants that have work \
throughout a window, averaged over the windows."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(mix=RESOURCES, setup=SETUPS):
        tenants = mixtures.with_equal_data(point["mix"], lab.parameters["flow_bytes"])
        window = lab.parameters[f"{point['mix']}_window"]
        reports = simulator.run(point["repeat"], tenants, nic=SETUPS[point["setup"]], window=window)
        for row in model.timeline(reports):
            yield point | row | {"finish_us": reports[row["series"]]["last_finish"] / 1000}


def _fairness_gain(column: str, runs: Samples) -> float:
    before, after = (model.mean_fairness(runs.where(setup=setup), column) for setup in SETUPS)
    return after / before


def _gain(samples: Samples, mix: str) -> Estimate:
    return model.per_repeat(samples.where(mix=mix), partial(_fairness_gain, RESOURCES[mix][0]))


def _finish(pick: Callable[[Iterable[float]], float], runs: Samples) -> Estimate:
    """A flow's completion time under OSMOSIS over that with no management, of the one picked."""
    return runs.extreme_ratio(
        pick, "finish_us", "osmosis", "reference", over=["series"], by="setup"
    )


def judge(samples: Samples) -> Iterator[Finding]:
    compute, io = (samples.where(mix=it) for it in RESOURCES)
    yield claims.ratio("The compute mix is fairer", 1.47, _gain(samples, "compute"))
    text = "In the compute mix a flow takes less time, at best"
    yield claims.ratio(text, 1 - 0.39, _finish(min, compute), UNKNOWN)
    # As a ratio of 1.03, a loss of any size would count as the paper's direction.
    yield claims.ratio(
        "The Histogram congestor's flow takes hardly longer",
        1,
        _finish(max, compute.where(series="histogram-congestor")),
        f"The paper's takes 3% longer. {ZERO_SUM}",
        tolerance=0.04,
    )
    yield claims.ratio("The IO mix is fairer", 1.83, _gain(samples, "io"), TURNS)
    text = "In the IO mix a flow takes less time, at best"
    yield claims.ratio(text, 1 - 0.63, _finish(min, io), UNKNOWN)
    yield claims.within(
        "In the IO mix every flow takes less time",
        "reduced for all tenants",
        _finish(max, io),
        at_most=1,
        unit="×",
        note=f"The flow that fares worst. {ZERO_SUM}",
    )


def plot(samples: Samples) -> Figure:
    rows = []
    for mix, name in {"compute": "Compute", "io": "IO"}.items():
        runs, (column, _) = samples.where(mix=mix, repeat=0), RESOURCES[mix]
        top, indices, shares = 1.05 * max(runs.distinct(column)), [], []
        for setup, title in TITLES.items():
            run = runs.where(setup=setup)
            heading = f"{name}, {title}: {model.mean_fairness(run, column):.2f}"
            indices.append(model.fairness_over_time(heading, run, column))
            shares.append(Curves("", run, model.TIME, RESOURCES[mix], top=top))
        rows += [indices, shares]
    tenants = {it: mixtures.label(it) for mix in mixtures.MIXES.values() for it in mix}
    figure = curves.grid(rows, tenants | model.FAIRNESS)
    for mix, panels in zip(RESOURCES, (figure.axes[:4], figure.axes[4:]), strict=True):
        for axes in panels:
            axes.set_xlim(0, 1.02 * max(samples.where(mix=mix).distinct("time_us")))
    return figure


def tabulate(samples: Samples) -> Table:
    def finish(tenant: str, setup: str) -> str:
        rows = samples.where(series=tenant, setup=setup).combined("finish_us", max, keeping=[])
        return significant(rows.mean("finish_us").value)

    tenants = [tenant for mix in mixtures.MIXES.values() for tenant in mix]
    rows = [[mixtures.label(it), *(finish(it, setup) for setup in SETUPS)] for it in tenants]
    return Table("Flow completion time (µs)", ["Tenant", "No management", "OSMOSIS"], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig12",
    title="A compute mix and an IO mix over time",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"flow_bytes": 1 << 20, "compute_window": 10_000, "io_window": 2000, "repeats": 9},
    quick={"repeats": 3},
    axes=dict([model.TIME]),
    measures=dict(RESOURCES.values()),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The first repeat of each mix: Jain's index with its mean in the title, and under "
    "it what each tenant gets.",
    tabulate=tabulate,
)
