"""Figure 10: fragmentation frees a victim's small sends, at a cost to the congestor."""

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

SETUPS = {
    "none": model.REFERENCE,
    **{
        f"{way}-{size}": model.osmosis(size, way)
        for way in ("software", "hardware")
        for size in (512, 64)
    },
}
SERIES = {name: name.capitalize().replace("-", ", ") for name in SETUPS}
SEND = 0
SIZE = ("size", "Congestor's packet size (bytes)")
RATE = ("congestor_mpps", "Congestor's rate (Mpps)")
TIME = ("victim_cycles", "Victim's time (cycles)")

METHOD = f"""\
{model.METHOD}

Both tenants send every packet out again. The victim sends 64 bytes for each packet that the \
congestor would at line rate. With no fragmentation the NIC is unmanaged; with it, by fragments of \
512 or 64 bytes, it has WLBVT and WRR. The victim's time is the median for which it holds a PU."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator, cycles = nic.Simulator(lab), lab.parameters["cycles"]
    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        size, setup = point["size"], SETUPS[point["series"]]
        tenants = [model.victim(SEND, size), model.transfer("congestor", SEND, size=size)]
        reports = simulator.run(point["repeat"], tenants, nic=setup, cycles=cycles)
        yield point | {
            "congestor_mpps": reports["congestor"]["mpps"],
            "victim_cycles": reports["victim"]["service"]["percentiles"][50],
        }


def judge(samples: Samples) -> Iterator[Claim]:
    largest = samples.where(size=max(samples.distinct("size")))
    for way in ("software", "hardware"):
        yield claims.ratio(
            f"Fragments of 64 bytes in {way} make the victim faster",
            10,
            largest.ratio("victim_cycles", "none", f"{way}-64"),
            "Beside the largest packets. Unmanaged, the victim waits behind the sends of every PU "
            "that the congestor holds, so the gain is set by the number of PUs.",
        )
        yield claims.ratio(
            f"Fragments of 64 bytes in {way} make the congestor slower",
            2,
            largest.ratio("congestor_mpps", "none", f"{way}-64"),
            "A handshake's cost sets this. The paper gives none; the model assumes 2 cycles.",
        )
    yield claims.ratio(
        "Management costs a congestor with small packets nothing",
        1,
        samples.where(size=64).ratio("congestor_mpps", "hardware-64", "none"),
        tolerance=0.05,
    )


def plot(samples: Samples) -> "Figure":
    panels = [Panel("", samples, SIZE, measure, log_y=True) for measure in (RATE, TIME)]
    return plots.panel_grid([panels], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig10",
    title="Fragmentation against head-of-line blocking",
    source=f"{PAPER}, §6.3.",
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "cycles": 400_000, "repeats": 5},
    quick={"sizes": [64, 512, 4096], "cycles": 200_000, "repeats": 2},
    axes=dict([SIZE]),
    measures=dict([TIME, RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
)
