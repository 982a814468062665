"""Figure 5: large transfers hold small ones up, on a NIC with no management."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, nic
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: In the order of `transfer.c`'s kinds.
SERIES = {
    "send": "Egress send",
    "host-write": "Host write",
    "host-read": "Host read",
    "l2-read": "L2 read",
}
SIZE = ("size", "Congestor's packet size (bytes)")
SLOWDOWN = ("slowdown", "Victim's slowdown")

METHOD = f"""\
{model.METHOD}

Both tenants make one transfer of the same kind for each packet. The victim sends 64 bytes for \
each of the congestor's packets, and together they fill the ingress link. The slowdown is its \
median service time over what it is at the same rate with no congestor."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    setup = {"nic": model.REFERENCE, "cycles": lab.parameters["cycles"]}
    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        kind = list(SERIES).index(point["series"])
        victim = model.victim(kind, point["size"])
        congestor = model.transfer("congestor", kind, size=point["size"])
        alone, beside = (
            simulator.run(point["repeat"], tenants, **setup)["victim"]["service"]["percentiles"][50]
            for tenants in ([victim], [victim, congestor])
        )
        yield point | {"slowdown": beside / alone, "cycles": beside}


def judge(samples: Samples) -> Iterator[Claim]:
    largest = max(samples.distinct("size"))
    for name, label in SERIES.items():
        note = f"Beside packets of {largest} bytes."
        if name == "send":
            note += (
                " Egress is no faster than ingress, so a queue builds up, and the victim waits"
                " behind the sends of half of the PUs."
            )
        else:
            note += (
                " This engine moves 512 Gbit/s and the link brings only 400, so no queue builds up:"
                " the victim waits for at most one large transfer, and one large fetch into L1."
            )
        here = samples.where(series=name, size=largest).mean("slowdown")
        yield claims.ratio(f"{label}: a congestor slows the victim down", (4, 15), here, note)


def plot(samples: Samples) -> "Figure":
    measures = [SLOWDOWN, ("cycles", "Victim's service time (cycles)")]
    return plots.panel_grid([[Panel("", samples, SIZE, it) for it in measures]], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig5",
    title="Head-of-line blocking in the IO engines",
    source=f"{PAPER}, §3.",
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "cycles": 400_000, "repeats": 5},
    quick={"sizes": [64, 512, 4096], "cycles": 200_000, "repeats": 2},
    axes=dict([SIZE]),
    measures=dict([SLOWDOWN]),
    measure=measure,
    judge=judge,
    plot=plot,
)
