"""Figure 12: fairness and flow completion times in a compute mix and an IO mix."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, nic
from offpath.results import claims, curves
from offpath.results.claims import Claim
from offpath.results.curves import Curves
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Sample, Samples

from . import PAPER, mixtures, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETUPS = {"reference": model.REFERENCE, "osmosis": model.osmosis()}
TITLES = {"reference": "no management", "osmosis": "OSMOSIS"}
#: What each mix contends for.
RESOURCES = {"compute": ("pus", "PUs held"), "io": ("io_gbps", "IO (Gbit/s)")}
TURNS = (
    "WRR takes turns by transactions, and a congestor's fragment of 512 bytes is five of a "
    "victim's transfers. The engines are contended only until the read congestor is done."
)

METHOD = f"""\
{mixtures.METHOD} Here all four start together, have a quarter of the ingress link, and have the \
same amount of data to process.

Fairness is Jain's index of PU time, or of bytes moved, among the tenants that have work \
throughout a window, averaged over the windows. The figure shows the first repeat."""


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


def _finish(runs: Samples, tenant: str) -> Estimate:
    return runs.where(series=tenant).ratio("finish_us", "osmosis", "reference", by="setup")


def judge(samples: Samples) -> Iterator[Claim]:
    unknown = "It depends on the flows' lengths and rates, which the paper does not give."
    for mix, name, fairer, sooner, worst in [
        ("compute", "compute", 1.47, 0.61, ("3% later", 1.0375)),
        ("io", "IO", 1.83, 0.37, ("all sooner", 1)),
    ]:
        runs = samples.where(mix=mix)
        gain = model.per_repeat(runs, partial(_fairness_gain, RESOURCES[mix][0]))
        yield claims.ratio(f"The {name} mix is fairer", fairer, gain, TURNS * (mix == "io"))
        finishes = {tenant: _finish(runs, tenant) for tenant in mixtures.MIXES[mix]}
        first, *_, last = sorted(finishes, key=lambda tenant: finishes[tenant].value)
        yield claims.ratio(
            f"In the {name} mix flows take less time, at best",
            sooner,
            finishes[first],
            f"{mixtures.label(first)}. {unknown}",
        )
        yield claims.within(
            f"In the {name} mix no flow loses much",
            worst[0],
            finishes[last],
            at_most=worst[1],
            unit="×",
            note=f"{mixtures.label(last)}. Unmanaged, it takes more than its share and is done "
            "early. The model's engines lose no capacity to blocking, so one flow's gain is "
            "another's loss.",
        )


def plot(samples: Samples) -> "Figure":
    # The two mixes' tenants share their looks, in order.
    names = [
        f"{it} {role}"
        for it in ("Reduce/read", "Histogram/write")
        for role in ("victim", "congestor")
    ]
    rows = []
    for mix, (column, label) in RESOURCES.items():
        looks = dict(zip(mixtures.MIXES[mix], names, strict=True))
        runs = samples.where(mix=mix, repeat=0)
        top, panels = 1.05 * max(runs.distinct(column)), []
        for setup, title in TITLES.items():
            run = runs.where(setup=setup)
            heading = f"{mix.capitalize().replace('Io', 'IO')}, {title}"
            heading += f": Jain {model.mean_fairness(run, column):.2f}"
            renamed = Samples({**row, "series": looks[row["series"]]} for row in run)
            panels.append(Curves(heading, renamed, model.TIME, (column, label), top=top))
        rows.append(panels)
    return curves.grid(rows, {name: name for name in names})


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
    tabulate=tabulate,
)
