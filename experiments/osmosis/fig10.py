"""Figure 10: fragmentation frees a victim's small sends, at a cost to the congestor."""

from collections.abc import Iterator, Mapping

from offpath.lab import Experiment, Lab, nic
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, measures, model, workloads
from .workloads import CONGESTOR, VICTIM

FRAGMENTED = {
    f"{way}-{size}": model.REFERENCE | {"fragmentation": way, "fragment": size}
    for way in ("software", "hardware")
    for size in (512, 64)
}
SETUPS: dict[str, Mapping[str, object]] = {"none": model.REFERENCE, **FRAGMENTED}
SERIES = {
    "none": "No fragments",
    **{name: f"{name.capitalize().replace('-', ', ')} B" for name in FRAGMENTED},
}
SIZE = ("size", "Congestor's sends (bytes)")
RATE = ("congestor_mpps", "Congestor's rate (Mpps)")
TIME = ("victim_cycles", "Victim's time (cycles)")

METHOD = f"""\
{model.METHOD}

{workloads.CONTENTION_METHOD} All are sends, and the PUs go by round robin. The victim's time is \
the mean for which it holds a PU."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(size=lab.parameters["sizes"], series=SERIES):
        workload = workloads.contention("send", point["size"])
        journeys = simulator.journeys(point["repeat"], workload, SETUPS[point["series"]])
        yield point | {
            "congestor_mpps": measures.mpps(measures.of(CONGESTOR, journeys)),
            "victim_cycles": measures.completion(measures.of(VICTIM, journeys)),
        }


def judge(samples: Samples) -> Iterator[Finding]:
    largest = samples.where(size=max(samples.distinct("size")))
    hardware = largest.ratio("victim_cycles", "none", "hardware-64").value
    yield claims.ratio(
        "OSMOSIS makes the victim's kernels faster, with the best fragmentation",
        10,
        estimates.extreme(max, [largest.ratios("victim_cycles", "none", it) for it in FRAGMENTED]),
        f"Beside the largest sends. The best is in software; in hardware it is {hardware:.1f}×. "
        "The paper does not say which its figure is of.",
    )
    yield claims.ratio(
        "Fragmentation slows the congestor, at worst",
        2,
        estimates.extreme(max, [largest.ratios("congestor_mpps", "none", it) for it in FRAGMENTED]),
        "With the largest sends.",
    )
    yield claims.check(
        "A congestor's throughput with 64-byte sends, fragmented against whole",
        samples.where(size=64).ratio("congestor_mpps", "hardware-64", "none"),
        note="It is 1 by construction: such a send is one fragment.",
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
    parameters={"sizes": model.SIZES, "repeats": 2},
    axes=dict([SIZE]),
    measures=dict([TIME, RATE]),
    revision=3,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="What each way of fragmenting costs the congestor, and gains the victim. Lines that "
    "cannot be seen lie under others.",
)
