"""Figure 4: round robin gives a tenant PUs in proportion to what its packets cost."""

from collections.abc import Iterator

from offpath.lab import Experiment, nic
from offpath.results import Figure, claims, curves
from offpath.results.claims import Finding
from offpath.results.samples import Samples

from . import LINK, PAPER, contention, model


def judge(samples: Samples) -> Iterator[Finding]:
    yield claims.ratio(
        "Under round robin the congestor holds twice the victim's PUs",
        contention.PUBLISHED["rr"],
        contention.of_run(samples, "rr"),
        tolerance=0.05,
    )


def plot(samples: Samples) -> Figure:
    panel = contention.occupancy("", samples, "rr")
    return curves.grid([[panel]], contention.SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig4",
    title="PU shares under round robin",
    source=f"{PAPER}, §3.",
    link=LINK,
    method=contention.METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters=contention.PARAMETERS,
    revision=2,
    axes=dict([model.TIME]),
    measures={"pus": "PUs held"},
    measure=lambda lab: contention.measure(lab, ["rr"]),
    judge=judge,
    plot=plot,
    caption="The PUs that each tenant holds in the first repeat. The stars are the paper's "
    "ratio of 2 to 1, as shares of 8 PUs.",
)
