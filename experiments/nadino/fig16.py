"""Figure 16: throughput and CPU of three Online Boutique chains on each data plane."""

from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate, significant
from offpath.results.samples import Samples

from . import PAPER, boutique, sk_msg
from .boutique import CHAINS, SERIES
from .sk_msg import SK_MSG

#: The paper's comparisons start at this load.
LEAST_CLIENTS = 20
MORE_CPU = {
    "spright": ("SPRIGHT", 1.58),
    "fuyao-k": ("FUYAO-K", 3.5),
    "nightcore": ("NightCore", 2.17),
}


def _most_cpu(samples: Samples, series: str) -> Estimate:
    """The paper says "up to", so this is the chain with the largest ratio."""
    ratios = [samples.where(chain=it).ratio("cpu_data_plane", series, "engine") for it in CHAINS]
    return max(ratios, key=lambda ratio: ratio.value)


def _sk_msg_throttles(samples: Samples) -> Claim:
    text = f"Above {LEAST_CLIENTS} clients SK_MSG throttles the engine"
    rising = {SK_MSG: "SK_MSG", "engine": "rings"}
    if not samples.where(series=SK_MSG):
        return claims.not_measured(text, " < ".join(rising.values()), "This user cannot load eBPF.")
    busy = Samples(sample for sample in samples if sample["clients"] > LEAST_CLIENTS)
    note = (
        "The paper's reason for the DPU's lead, tried with both engines on the host: on rings it "
        f"serves {busy.ratio('rps', 'engine', SK_MSG).describe('×')} as many requests."
    )
    return claims.order(text, busy, "rps", rising, note)


def judge(samples: Samples) -> Iterator[Claim]:
    loaded = Samples(sample for sample in samples if sample["clients"] >= LEAST_CLIENTS)
    lead = partial(loaded.ratio, "rps")
    yield claims.ratio(
        "The engine serves more requests than SPRIGHT",
        (2.4, 4.1),
        lead("engine", "spright"),
        f"Geometric mean over the chains and the loads from {LEAST_CLIENTS} clients up."
        + boutique.spright_f(loaded, lead),
    )
    yield claims.ratio(
        "The engine serves more requests than NightCore",
        (5.1, 20.9),
        lead("engine", "nightcore"),
        "NightCore-style crosses no node for a call, and shares our gateway and library.",
    )
    yield boutique.fuyao_f("The engine serves more requests than FUYAO-F", (2.1, 4.1), loaded, lead)
    for series, (name, paper) in MORE_CPU.items():
        text = f"{name}'s data plane uses more CPU than the engine on the host, by up to"
        if not loaded.where(series=series):
            yield boutique.no_fuyao(text, f"{paper}×")
            continue
        yield claims.ratio(
            text,
            paper,
            _most_cpu(loaded, series),
            "Ingress, gateway and engines at equal numbers of clients, not equal throughput.",
        )
    yield _sk_msg_throttles(samples)
    busy = Samples(sample for sample in samples if sample["clients"] > LEAST_CLIENTS)
    text = "Above 20 clients the engine serves more on the DPU than on the host"
    yield boutique.on_dpu(text, (1.3, 1.8), busy, partial(busy.ratio, "rps"))


def tabulate(samples: Samples) -> Table:
    loads = samples.distinct("clients")
    rows = [
        [f"{chain}, {label}"]
        + [
            significant(samples.where(chain=key, series=series, clients=it).mean("rps").value)
            for it in loads
        ]
        for key, chain in CHAINS.items()
        for series, label in sk_msg.measured(samples, SERIES).items()
    ]
    return Table("Requests a second", ["Clients", *map(str, loads)], rows)


EXPERIMENT = Experiment(
    id="nadino/fig16",
    title="Online Boutique, throughput and CPU",
    source=f"{PAPER}, §4.3.",
    method=boutique.METHOD,
    needs=boutique.NEEDS,
    missing=boutique.MISSING,
    parameters={"clients": [1, 20, 40, 60, 80], "seconds": 0.9, "repeats": 5, "warm_up": 0.5},
    quick={"clients": [20, 80], "seconds": 0.2, "repeats": 4, "warm_up": 0.1},
    axes=boutique.AXES,
    measures={
        "rps": "Requests a second",
        "cpu_data_plane": "Data-plane CPU (% of a core)",
        "cpu_us_per_request": "CPU a request (µs)",
    },
    measure=boutique.measure,
    judge=judge,
    plot=partial(
        plots.line_grid,
        x=("clients", "Clients"),
        rows={
            "rps": "Requests a second",
            "cpu_data_plane": "Data-plane CPU\n(% of a core)",
            "cpu_us_per_request": "CPU a request, with\nfunctions (µs)",
        },
        columns=("chain", CHAINS),
        series=SERIES,
    ),
    tabulate=tabulate,
)
