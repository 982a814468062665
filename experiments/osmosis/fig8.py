"""Figure 8: the schedulers' gates, by the number of queues."""

from collections.abc import Iterator

from offpath import installation
from offpath.lab import Experiment, Lab, Table, yosys
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER

#: In the order of `scheduler.sv`'s policies.
SERIES = {"rr": "RR", "wrr": "WRR", "wlbvt": "WLBVT"}
QUEUES, GATES = ("queues", "Queues"), ("gates", "Gate equivalents")
#: The paper's design has this many, and the ratio depends on the number.
FULL_SIZE = 128

METHOD = """\
Yosys maps the SystemVerilog in stack/base/sched/rtl, for 32 PUs, to NAND, NOR and NOT gates and \
flip-flops. A gate equivalent is four transistors. Every scheduler includes a 17-bit count of each \
queue's packets, and none the descriptors themselves. There is no cell library and no timing \
constraint, where the paper has Design Compiler at 1 GHz in 22 nm."""


def measure(lab: Lab) -> Iterator[Sample]:
    design = yosys.Design(lab.target, installation.root() / "stack/base/sched/rtl", top="scheduler")
    for point in lab.sweep(queues=lab.parameters["queues"], series=SERIES):
        policy = list(SERIES).index(point["series"])
        yield point | {"gates": design.gates(POLICY=policy, QUEUES=point["queues"])}


def _gates(samples: Samples, series: str, queues: int) -> float:
    return float(samples.where(series=series, queues=queues).distinct("gates")[0])


def judge(samples: Samples) -> Iterator[Finding]:
    *_, few, more, most = samples.distinct("queues")

    def slope(series: str, low: int, high: int) -> float:
        return (_gates(samples, series, high) - _gates(samples, series, low)) / (high - low)

    for series in ("wrr", "wlbvt"):
        yield claims.check(
            f"{SERIES[series]}: a queue's gates in the last step of the sweep, over the one before",
            estimates.exact(slope(series, more, most) / slope(series, few, more)),
            note="Growth is linear by construction: each queue gets a copy of the same circuit.",
        )
    each = slope("wlbvt", more, most)
    shared = _gates(samples, "wlbvt", most) - most * each
    yield claims.ratio(
        f"WLBVT takes more gates than RR, at {FULL_SIZE} queues",
        7,
        estimates.exact(_gates(samples, "wlbvt", FULL_SIZE) / _gates(samples, "rr", FULL_SIZE)),
        f"A queue costs RR {slope('rr', more, most):,.0f} gates, nearly all for counting its "
        f"packets, and WLBVT {each:,.0f}: two 64-bit counters, a weight, a rank and the cap's "
        f"multiplier. About {round(shared, -3):,.0f} more are shared, mostly the divider. The "
        "paper does not say how much of a queue's own state its RR includes, and any that both "
        "have lowers the ratio.",
    )


def plot(samples: Samples) -> Figure:
    groups = ("queues", {it: str(it) for it in samples.distinct("queues")})
    figure = plots.bar_grid([[plots.Bars("", samples, groups, GATES, log_y=True)]], SERIES)
    [axes] = figure.axes
    axes.set_xlabel(QUEUES[1])
    return figure


def tabulate(samples: Samples) -> Table:
    rows = [
        [str(queues), *(f"{_gates(samples, series, queues):,.0f}" for series in SERIES)]
        for queues in samples.distinct("queues")
    ]
    return Table(GATES[1], [QUEUES[1], *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="osmosis/fig8",
    title="The schedulers' size in gates",
    source=f"{PAPER}, §6.1.",
    link=LINK,
    revision=2,
    method=METHOD,
    needs=["yosys"],
    fidelity="simulated",
    parameters={"queues": [4, 8, 16, 32, 64, FULL_SIZE], "repeats": 1},
    quick={"queues": [8, 32, FULL_SIZE]},
    missing={"Share of the chip's area": "It takes PsPIN's sources and a 22 nm library."},
    axes=dict([QUEUES]),
    measures=dict([GATES]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Each scheduler's size. The paper's text gives no gate counts, only the ratio below.",
    tabulate=tabulate,
)
