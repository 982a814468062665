"""Figure 7: how the per-packet budget, and what Reduce sustains, grow with the clusters."""

import statistics
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, nic
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, kernels, model

LINKS = {f"{gbps} Gbit/s": gbps for gbps in (400, 800, 1600)}
REDUCE_SIZE = 512
CLUSTERS = ("clusters", "Clusters of 8 PUs")
BUDGET = ("budget", "Mean budget (cycles)")
RATE = ("mpps", "Reduce at 512 B (Mpps)")

METHOD = f"""\
{model.METHOD}

The budget is a formula, averaged over the powers of two from 64 to 4,096 bytes. Reduce's service \
time and throughput on 512-byte packets are simulated, with the AXI links widened in step with the \
network's."""


def measure(lab: Lab) -> Iterator[Sample]:
    simulator = nic.Simulator(lab)
    for point in lab.sweep(clusters=lab.parameters["clusters"], series=LINKS):
        clusters, gbps, repeat = point["clusters"], LINKS[point["series"]], point["repeat"]
        hardware = {"clusters": clusters, "link_gbps": gbps, "axi_bits": 512 * gbps // 400}
        traffic = {"size": REDUCE_SIZE, "packets": 8 * clusters * lab.parameters["packets_per_pu"]}
        reports = simulator.run(repeat, [{"kernel": "reduce", "traffic": traffic}], nic=hardware)
        yield point | {
            "budget": model.budget(statistics.fmean(model.SIZES), 8 * clusters, gbps),
            "service": simulator.alone(repeat, "reduce", REDUCE_SIZE),
            "unrolled": simulator.alone(repeat, kernels.path("unrolled"), REDUCE_SIZE),
            "mpps": reports["reduce"]["mpps"],
        }


def judge(samples: Samples) -> Iterator[Finding]:
    fastest, most = samples.where(series="1600 Gbit/s"), max(samples.distinct("clusters"))
    yield claims.check(
        f"Reduce's throughput on {most} clusters, against one",
        fastest.ratio("mpps", most, 1, by="clusters"),
        note="It is linear by construction: the model's clusters share only the link and its AXI "
        "port, and this link is not the limit. The paper's claim is about the chip's area.",
    )
    four = samples.where(series="400 Gbit/s", clusters=4)
    words = (REDUCE_SIZE - 28) // 4
    service, budget = four.mean("service").value, four.mean("budget").value
    yield claims.within(
        "Four clusters' mean budget covers Reduce at 512 bytes",
        "within the budget",
        model.per_repeat(four, lambda run: sum(row["service"] / row["budget"] for row in run)),
        at_most=1,
        unit="×",
        note=f"It takes {service / words:.1f} cycles a word, and the budget allows "
        f"{budget / words:.1f}. The cause is the loop's overhead: unrolled eight times, it takes "
        f"{four.mean('unrolled').value / words:.1f}. The authors compile with PULP's hardware "
        "loops and post-increment loads, which remove that overhead, and clang cannot emit them.",
    )


def plot(samples: Samples) -> Figure:
    service = [
        {**row, "series": "reduce", "budget": row["service"]}
        for row in samples.where(series="400 Gbit/s")
    ]
    panels = [
        Panel("", Samples([*samples, *service]), CLUSTERS, BUDGET, log_y=True),
        Panel("", samples, CLUSTERS, RATE, log_y=True),
    ]
    series = {**{it: it for it in LINKS}, "reduce": "Reduce's service time at 512 B"}
    return plots.panel_grid([panels], series)


EXPERIMENT = Experiment(
    id="osmosis/fig7",
    title="The per-packet budget by clusters and link rate",
    source=f"{PAPER}, §6.1.",
    link=LINK,
    method=METHOD,
    needs=nic.NEEDS,
    fidelity="simulated",
    parameters={"clusters": [1, 2, 4, 8, 16, 32], "packets_per_pu": 100, "repeats": 3},
    quick={"packets_per_pu": 20, "repeats": 2},
    missing={
        "Chip area": "It takes PsPIN's sources and a 22 nm library, and the paper's text has no "
        "figures for it."
    },
    axes=dict([CLUSTERS]),
    measures=dict([BUDGET, RATE]),
    revision=2,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Left, the paper's per-packet budget, averaged over packet sizes, against what "
    "Reduce takes. Right, Reduce's simulated throughput, where the paper has the chip's "
    "area.",
)
