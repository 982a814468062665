"""Figure 10: fragmentation frees a victim's small sends, at a cost to the congestor."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, nic
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model

SETUPS = {
    "none": model.REFERENCE,
    "whole": model.osmosis(fragmentation="none"),
    **{
        f"{way}-{size}": model.osmosis(size, way)
        for way in ("software", "hardware")
        for size in (512, 64)
    },
}
FRAGMENTED = [name for name in SETUPS if "-" in name]
SERIES = {
    "none": "No management",
    "whole": "WLBVT and WRR only",
    **{name: f"{name.capitalize().replace('-', ', ')} B" for name in FRAGMENTED},
}
SEND = 0
SIZE = ("size", "Congestor's packet size (bytes)")
RATE = ("congestor_mpps", "Congestor's rate (Mpps)")
TIME = ("victim_cycles", "Victim's time (cycles)")

METHOD = f"""\
{model.METHOD}

Both tenants send every packet out again. The victim sends 64 bytes for each packet that the \
congestor would at line rate. OSMOSIS has WLBVT, WRR among tenants, and fragments of 512 or 64 \
bytes. A series of our own has its schedulers and no fragments, to tell their parts apart. The \
victim's time is the median for which it holds a PU."""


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


def judge(samples: Samples) -> Iterator[Finding]:
    largest = samples.where(size=max(samples.distinct("size")))
    yield claims.ratio(
        "OSMOSIS makes the victim's kernels faster, with the best fragmentation",
        10,
        estimates.extreme(max, [largest.ratios("victim_cycles", "none", it) for it in FRAGMENTED]),
        "Beside the largest packets. Unmanaged, the victim waits behind the sends of every PU "
        "that the congestor holds, so the gain is set by the number of PUs.",
    )
    for step, before, after in [
        ("the schedulers alone", "none", "whole"),
        ("adding 64-byte fragments in hardware", "whole", "hardware-64"),
    ]:
        gain = largest.ratio("victim_cycles", before, after)
        yield claims.check(f"The victim's gain from {step}", gain)
    yield claims.check(
        "The congestor's slowdown at worst, against the paper's 2×",
        estimates.extreme(max, [largest.ratios("congestor_mpps", "none", it) for it in FRAGMENTED]),
        note="It follows from the handshake, for which the paper gives no cost and the model "
        "assumes 2 cycles: 64 bytes then take 3 cycles, and 1.28 on the link.",
    )
    yield claims.check(
        "A congestor's throughput with 64-byte packets, managed against unmanaged",
        samples.where(size=64).ratio("congestor_mpps", "hardware-64", "none"),
        note="It is 1 by construction: such a packet is one fragment, and the model hides a "
        "decision behind the packet's fetch.",
    )


def plot(samples: Samples) -> Figure:
    panels = [Panel("", samples, SIZE, measure, log_y=True) for measure in (RATE, TIME)]
    return plots.panel_grid([panels], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig10",
    title="Fragmentation against head-of-line blocking",
    source=f"{PAPER}, §6.3.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"sizes": model.SIZES, "cycles": 400_000, "repeats": 9},
    quick={"sizes": [64, 512, 4096], "cycles": 200_000, "repeats": 5},
    axes=dict([SIZE]),
    measures=dict([TIME, RATE]),
    revision=2,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="What each way of fragmenting costs the congestor, and gains the victim. Lines that "
    "cannot be seen lie under others.",
)
