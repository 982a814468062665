"""Figure 4: round robin gives a tenant PUs in proportion to what its packets cost."""

from typing import TYPE_CHECKING

from offpath.lab import Experiment, nic
from offpath.results import curves
from offpath.results.samples import Samples

from . import PAPER, contention, model

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(samples: Samples) -> "Figure":
    panel = contention.occupancy("Round robin", samples.where(repeat=0))
    return curves.grid([[panel]], contention.SERIES)


EXPERIMENT = Experiment(
    id="osmosis/fig4",
    title="PU shares under round robin",
    source=f"{PAPER}, §3.",
    method=contention.METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters=contention.PARAMETERS,
    quick=contention.QUICK,
    axes=dict([model.TIME]),
    measures={"pus": "PUs held"},
    measure=lambda lab: contention.measure(lab, ["rr"]),
    judge=lambda samples: [contention.twice_the_pus(samples)],
    plot=plot,
)
