"""Table 2: mean latency of three Online Boutique chains on each data plane."""

import itertools
from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Samples

from . import PAPER, boutique, sk_msg
from .boutique import CHAINS, SERIES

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
#: Our engine runs on host cores, so this is its row.
ON_HOST = "NADINO (CNE)"
#: The row that each baseline stands for.
ROWS = {"spright": "SPRIGHT", "fuyao-k": "FUYAO-K", "nightcore": "NightCore"}


def _span(top: list[float], bottom: list[float]) -> tuple[float, float]:
    ratios = [above / below for above, below in zip(top, bottom, strict=True)]
    return min(ratios), max(ratios)


def _stated(top: str, bottom: str) -> str:
    return "{:.3g}–{:.3g}×".format(*_span(PUBLISHED[top], PUBLISHED[bottom]))


def judge(samples: Samples) -> Iterator[Claim]:
    def lag(ours: str, baseline: str) -> Estimate:
        return samples.ratio("latency_ms", baseline, ours)

    # SPRIGHT and FUYAO-K change places from cell to cell, so the table has two orders.
    for middle in ("spright", "fuyao-k"):
        rising = {"engine": "engine", middle: ROWS[middle], "nightcore": ROWS["nightcore"]}
        text = f"Latency is in the table's order, around {ROWS[middle]}"
        if samples.where(series=middle):
            yield claims.order(text, samples, "latency_ms", rising)
        else:
            yield boutique.no_fuyao(text, " < ".join(rising.values()))
    for series, row in ROWS.items():
        text = f"{row} takes longer than the engine on the host"
        if not samples.where(series=series):
            yield boutique.no_fuyao(text, _stated(row, ON_HOST))
            continue
        yield claims.ratio(
            text,
            _span(PUBLISHED[row], PUBLISHED[ON_HOST]),
            lag("engine", series),
            "The range of the paper's nine cells, and the geometric mean of ours."
            + (boutique.spright_f(samples, lag) if series == "spright" else ""),
        )
    yield boutique.fuyao_f(
        "FUYAO-F takes longer than the engine on the host",
        _span(PUBLISHED["FUYAO-F"], PUBLISHED[ON_HOST]),
        samples,
        lag,
    )
    yield claims.ratio(
        "The engine's latency grows from 20 to 80 clients",
        _span(PUBLISHED[ON_HOST][2::3], PUBLISHED[ON_HOST][0::3]),
        samples.where(series="engine").ratio("latency_ms", 80, 20, by="clients"),
    )
    text = "The engine takes longer on the host than on the DPU, except at light load"
    yield boutique.on_dpu(text, _span(PUBLISHED[ON_HOST], PUBLISHED["NADINO (DNE)"]), samples, lag)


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
    method=boutique.METHOD,
    needs=boutique.NEEDS,
    missing=boutique.MISSING,
    parameters={"clients": CLIENTS, "seconds": 0.9, "repeats": 5, "warm_up": 0.5},
    quick={"seconds": 0.15, "repeats": 4, "warm_up": 0.1},
    axes=boutique.AXES,
    measures={"latency_ms": "Mean latency (ms)", "p99_ms": "99th percentile (ms)"},
    measure=boutique.measure,
    judge=judge,
    plot=partial(
        plots.line_grid,
        x=("clients", "Clients"),
        rows={"latency_ms": "Mean latency (ms)"},
        columns=("chain", CHAINS),
        series=SERIES,
    ),
    tabulate=tabulate,
)
