"""Figure 7: the throughput of each workload, alone on each back end."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import PAPER, backends
from .backends import PARALLEL, SERIES, WORKLOADS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RATE = ("rps", "Requests a second")
#: The paper gives one range for both baselines and both loads.
PAPERS = {"web": (27, 736), "kv": (27, 736), "grey": (5, 15)}
BASELINES = {"python": "bare metal", "container": "a container"}

METHOD = f"""\
One request is in flight, or {PARALLEL}. {backends.METHOD}

{backends.EXTRA}"""


def measure(lab: Lab) -> Iterator[Sample]:
    with backends.Rig(lab, {it: backends.calls(it, lab.seed) for it in WORKLOADS}) as rig:
        rig.start(SERIES)
        loads = lab.parameters["in_flight"]
        for point in lab.sweep(workload=WORKLOADS, in_flight=loads, series=SERIES):
            report = rig.sample(point["series"], point["workload"], point["in_flight"])
            yield point | {"rps": report.rps}


def judge(samples: Samples) -> Iterator[Claim]:
    for workload, paper in PAPERS.items():
        for count in samples.distinct("in_flight"):
            gains = backends.gains(samples.where(workload=workload, in_flight=count), "rps")
            text = f"{WORKLOADS[workload]}, {count} in flight: a lambda serves more than"
            note = f"Against the native service it is {gains['native'].describe('×')}."
            for series, name in BASELINES.items():
                yield claims.ratio(f"{text} {name}", paper, gains[series], note)
    text = "These hold with the runtime on a NIC's own cores"
    yield claims.needs_hardware(text, "5–736×", "a BlueField")


def plot(samples: Samples) -> "Figure":
    loads = {it: f"{it} in flight" for it in samples.distinct("in_flight")}
    panels = [
        plots.Bars(label, samples.where(workload=name), ("in_flight", loads), RATE, log_y=True)
        for name, label in WORKLOADS.items()
    ]
    return plots.bar_grid([panels], SERIES)


def tabulate(samples: Samples) -> Table:
    def rates(own: Samples) -> list[str]:
        return [significant(own.where(series=it).mean("rps").value) for it in SERIES]

    rows = [
        [label, str(count), *rates(samples.where(workload=name, in_flight=count))]
        for name, label in WORKLOADS.items()
        for count in samples.distinct("in_flight")
    ]
    return Table("Requests a second", ["Workload", "In flight", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig7",
    title="Throughput of one workload in isolation",
    source=f"{PAPER}, §6.3.1.",
    method=METHOD,
    needs=backends.NEEDS,
    stays_here=True,
    parameters={"in_flight": [1, PARALLEL], "seconds": 0.8, "repeats": 5},
    quick={"seconds": 0.12, "repeats": 6},
    axes={"in_flight": "Requests in flight", "workload": "Workload"},
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
