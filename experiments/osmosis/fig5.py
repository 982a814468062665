"""Figure 5: large transfers hold small ones up, on a NIC with no management."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, model

#: In the order of `transfer.c`'s kinds.
SERIES = {
    "send": "Egress send",
    "host-write": "Host write",
    "host-read": "Host read",
    "l2-read": "L2 read",
}
SIZE = ("size", "Congestor's packet size (bytes)")
SLOWDOWN = ("slowdown", "Victim's slowdown (×)")
LEAST, MOST = 4, 15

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


def judge(samples: Samples) -> Iterator[Finding]:
    largest = samples.where(size=max(samples.distinct("size")))
    least, most = (model.extreme(pick, largest, "slowdown", "series") for pick in (min, max))
    # A mean over the kinds could lie in the range though none of them does.
    furthest = least if LEAST / least.value > most.value / MOST else most
    yield claims.ratio(
        "A congestor slows every kind of a victim's IO down",
        (LEAST, MOST),
        furthest,
        "The kind that fits the range worst, beside the largest packets. Egress is no faster than "
        "ingress, so a queue builds up, and the victim waits behind the sends of half of the PUs. "
        "The other engines move 512 Gbit/s and the link brings only 400, so there it waits for at "
        "most one large transfer, and one large fetch into L1.",
    )
    for name, label in SERIES.items():
        here = largest.where(series=name).geometric_mean("slowdown")
        text = f"{label}: the slowdown is in the paper's range"
        yield claims.check(text, here, holds=LEAST <= here.value <= MOST)


def plot(samples: Samples) -> Figure:
    paper = [Published("", None, it) for it in (LEAST, MOST)]
    return plots.panel_grid([[Panel("", samples, SIZE, SLOWDOWN, paper=paper)]], SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig5",
    title="Head-of-line blocking in the IO engines",
    source=f"{PAPER}, §3.",
    link=LINK,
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
    caption="How much longer a victim's 64-byte transfer takes beside a congestor. The level "
    "lines are the ends of the paper's range.",
)
