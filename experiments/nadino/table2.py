"""Table 2: mean latency of three Online Boutique chains on each data plane."""

import itertools
from collections.abc import Iterator

from offpath.lab import Experiment, Table
from offpath.results import Figure, claims, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import significant
from offpath.results.plots import Panel, Published
from offpath.results.samples import Samples

from . import LINK, PAPER, boutique, sk_msg
from .boutique import CHAINS, ON_DPU, PLANES, PROXIED, SERIES

LATENCY = ("latency_ms", "Mean latency (ms)")
CLIENTS = [20, 60, 80]
CELLS = list(itertools.product(CHAINS, CLIENTS))
#: The paper's milliseconds, in the order of CELLS.
PUBLISHED = {
    "NADINO (DNE)": [1.12, 2.55, 3.19, 2.07, 3.35, 4.36, 2.07, 3.92, 5.18],
    "NADINO (CNE)": [1.43, 4.39, 5.62, 1.85, 5.14, 6.50, 2.06, 6.04, 7.63],
    "FUYAO-F": [3.53, 5.96, 7.53, 3.43, 7.16, 9.02, 4.26, 8.23, 10.7],
    "FUYAO-K": [4.88, 8.28, 20.5, 4.95, 9.22, 10.2, 5.33, 9.46, 11.4],
    "Junction": [3.06, 5.20, 6.68, 3.07, 6.28, 7.86, 3.74, 7.31, 9.47],
    "SPRIGHT": [2.66, 7.78, 10.4, 2.69, 7.95, 10.6, 3.27, 9.62, 12.8],
    "NightCore": [10.8, 32.4, 42.8, 22.2, 65.1, 89.5, 18.4, 55.2, 73.4],
}
#: The row that each series stands for.
ROWS = {
    "engine": "NADINO (CNE)",
    ON_DPU: "NADINO (DNE)",
    "spright": "SPRIGHT",
    "fuyao": "FUYAO-F",
    "fuyao-k": "FUYAO-K",
    "nightcore": "NightCore",
}
#: Each baseline, our engine on the host behind the same ingress, and that ingress.
PAIRS = [
    ("spright", "engine", "our gateway"),
    ("fuyao", "engine", "our gateway"),
    ("fuyao-k", "engine-k", "nginx"),
    ("nightcore", "engine", "our gateway"),
]


def _lag(samples: Samples, baseline: str, ours: str, ingress: str) -> Claim:
    name = SERIES[baseline.removesuffix("-k")]
    text = f"{name} takes longer than the engine on the host, both behind {ingress}"
    cells = zip(PUBLISHED[ROWS[baseline]], PUBLISHED[ROWS["engine"]], strict=True)
    ratios = [theirs / own for theirs, own in cells]
    paper = min(ratios), max(ratios)
    if not samples.where(series=baseline):
        return claims.not_measured(text, "{:.3g}–{:.3g}×".format(*paper), boutique.NO_RDMA)
    note = (
        f"The range of the paper's nine cells for {ROWS[baseline]}, and the geometric mean of "
        "ours. The paper's figure includes the gain from its ingress."
    )
    note += boutique.with_ingress(samples, baseline, "latency_ms")
    if baseline == "nightcore":
        note += " It crosses no node for a call, and on one machine a second node brings no cores."
    return claims.ratio(text, paper, samples.ratio("latency_ms", baseline, ours), note)


def judge(samples: Samples) -> Iterator[Finding]:
    # These keep their places in all nine cells. FUYAO's rows change places with SPRIGHT's.
    rising = {
        it: SERIES[it] for it in ("engine", "spright", "nightcore") if samples.where(series=it)
    }
    order = claims.order("Latency is in the table's order", samples, "latency_ms", rising)
    for claim in [order, *(_lag(samples, *pair) for pair in PAIRS)]:
        yield claims.unless_emulated(samples, "real CPUs", claim)
    yield claims.check(
        "The ingress's step: latency behind nginx against our gateway, on the same engine",
        samples.ratio("latency_ms", "engine-k", "engine"),
    )
    busy = Samples(sample for sample in samples if sample["clients"] > CLIENTS[0])
    if busy.where(series=ON_DPU):
        lag = busy.ratio("latency_ms", "engine", ON_DPU)
        yield claims.check(
            f"Above {CLIENTS[0]} clients the engine takes longer on the host than on the DPU",
            lag,
            note="In a closed loop this is the ratio of rates, which Figure 16 scores.",
            holds=lag.low > 1 if samples.distinct("fidelity") == ["hardware"] else None,
        )


def plot(samples: Samples) -> Figure:
    def panel(title: str, chain: str, series: list[str]) -> Panel:
        paper = [
            Published(name, clients, PUBLISHED[row][CELLS.index((chain, clients))])
            for name, row in ROWS.items()
            if name in series and samples.where(series=name)
            for clients in CLIENTS
        ]
        own = boutique.only(samples, *series).where(chain=chain)
        return Panel(title, own, boutique.CLIENTS, LATENCY, "linear", log_y=True, paper=paper)

    rows = [
        [panel(title.format(name), chain, series) for chain, name in CHAINS.items()]
        for title, series in [("{}", [*PLANES]), ("{}, by ingress", ["engine", *PROXIED])]
    ]
    return plots.panel_grid(rows, SERIES, share_y=True)


def tabulate(samples: Samples) -> Table:
    def row(series: str) -> list[float]:
        cells = [samples.where(series=series, chain=chain, clients=n) for chain, n in CELLS]
        return [cell.mean("latency_ms").value for cell in cells]

    rows = {
        f"Here: {label}": row(series) for series, label in sk_msg.measured(samples, SERIES).items()
    }
    rows |= {f"Paper: {name}": cells for name, cells in PUBLISHED.items()}
    return Table(
        "Mean latency in milliseconds, by chain and number of clients",
        ["", *(f"{chain.capitalize()} {clients}" for chain, clients in CELLS)],
        [[name, *map(significant, cells)] for name, cells in rows.items()],
    )


EXPERIMENT = Experiment(
    id="nadino/table2",
    title="Online Boutique, mean latency",
    source=f"{PAPER}, §4.3.",
    link=LINK,
    caption=(
        "Mean latency of each data plane behind our gateway (top), and behind nginx (bottom). "
        "The paper's values for the engine are those on the host, NADINO (CNE)."
    ),
    revision=2,
    method=boutique.METHOD,
    needs=boutique.NEEDS,
    missing=boutique.MISSING,
    parameters={
        "clients": CLIENTS,
        "seconds": 0.9,
        "repeats": 5,
        "warm_up": 0.5,
        "emulated": boutique.EMULATED,
    },
    quick={"seconds": 0.2, "repeats": 4, "warm_up": 0.1},
    axes=boutique.AXES,
    measures=dict([LATENCY, ("p99_ms", "99th percentile (ms)")]),
    measure=boutique.measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
