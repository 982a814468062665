"""Figure 11: what management costs a workload that has the NIC to itself."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, nic
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SETUPS = {"reference": model.REFERENCE, "osmosis": model.osmosis(), "fine": model.osmosis(64)}
SERIES = {
    "reference": "No management",
    "osmosis": "OSMOSIS, 512 B fragments",
    "fine": "OSMOSIS, 64 B fragments",
}
RATE = ("mpps", "Mpps")

METHOD = f"""\
{model.METHOD}

One tenant fills the ingress link. The paper does not give this figure's fragment size, so two are \
run, and the model's default of 512 bytes is judged."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(kernel=model.KERNELS, size=lab.parameters["sizes"], series=SERIES):
        traffic = {"size": point["size"], "packets": lab.parameters["bytes"] // point["size"]}
        tenant = {"kernel": point["kernel"], "traffic": traffic}
        [report] = simulator.run(point["repeat"], [tenant], nic=SETUPS[point["series"]]).values()
        yield point | {"mpps": report["mpps"]}


def _losses(samples: Samples, series: str) -> Iterator[Sample]:
    """In per cent of the throughput with no management."""
    for row in samples.where(series=series):
        point = {key: row[key] for key in ("kernel", "size", "repeat")}
        [reference] = samples.where(series="reference", **point)
        yield {**point, "loss": 100 * abs(1 - row["mpps"] / reference["mpps"])}


def judge(samples: Samples) -> Iterator[Claim]:
    def worst(series: str, kernels: dict[str, str]) -> Estimate:
        rows = [row for row in _losses(samples, series) if row["kernel"] in kernels]
        return model.extreme(rows, "loss", max)

    yield claims.within(
        "Management leaves compute kernels' throughput alone",
        "±3%",
        worst("osmosis", model.COMPUTE),
        at_most=3,
        unit="%",
        note="The model hides a decision behind the packet's fetch, as the paper describes, so "
        "this follows from its design.",
    )
    yield claims.within(
        "Management costs IO kernels some throughput, at worst",
        "2–23%",
        worst("osmosis", model.IO),
        at_least=2,
        at_most=23,
        unit="%",
        note="With its handshake, a fragment of 512 bytes takes 10 cycles on AXI and 10.24 on the "
        "link, which hides the cost. With fragments of 64 bytes the worst loss is "
        f"{worst('fine', model.IO).value:.0f}%, so the paper's range lies between the two.",
    )
    for kernel, paper, note in [
        ("aggregate", 310, "Set by the kernel's instructions."),
        ("io-write", 332, "Set by AXI: one beat and an assumed handshake of 2 cycles."),
    ]:
        yield claims.within(
            f"{model.KERNELS[kernel]} reaches its highest rate",
            f"{paper} Mpps",
            model.extreme(samples.where(kernel=kernel, series="osmosis"), "mpps", max),
            at_least=paper * (1 - claims.TOLERANCE),
            at_most=paper * (1 + claims.TOLERANCE),
            unit=" Mpps",
            note=note,
        )


def plot(samples: Samples) -> "Figure":
    panels = [
        Panel(title, samples.where(kernel=kernel), model.SIZE, RATE, log_y=True)
        for kernel, title in model.KERNELS.items()
    ]
    return plots.panel_grid([panels[:3], panels[3:]], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig11",
    title="Each workload alone, with and without management",
    source=f"{PAPER}, §6.4.",
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "bytes": 4 << 20, "repeats": 3},
    quick={"sizes": [64, 512, 4096], "bytes": 1 << 20, "repeats": 2},
    axes=dict([model.SIZE]),
    measures=dict([RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
)
