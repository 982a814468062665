"""Figure 16: throughput and CPU of three Online Boutique chains on each data plane."""

from collections.abc import Iterator

from offpath.lab import Experiment, Table
from offpath.results import Figure, claims, plots
from offpath.results.claims import Check, Claim, Finding
from offpath.results.estimates import significant
from offpath.results.samples import Samples

from . import LINK, PAPER, boutique, sk_msg
from .boutique import CHAINS, ON_DPU, PLANES, PROXIED, SERIES
from .sk_msg import SK_MSG

RATE = ("rps", "Requests a second")
CPU = ("cpu_data_plane", "Data-plane CPU (% of a core)")
DEVICE = "two BlueFields"
#: The paper's comparisons start at this load.
LEAST_CLIENTS = 20
#: How many times each baseline's rate the paper's engine on the DPU serves.
DPU_LEADS = {"spright": (2.4, 4.1), "fuyao": (2.1, 4.1), "nightcore": (5.1, 20.9)}
#: Up to how many times the CPU of the paper's engine on the host each uses, and what that rests on.
MORE_CPU = {
    "spright": (1.58, "The paper's engine leaves its copies to an RNIC; the soft fabric does not."),
    "fuyao": (3.5, "FUYAO's receivers poll and its worker ends HTTP; neither is so here."),
    "nightcore": (2.17, "NightCore handles HTTP twice; behind our gateway it is handled once."),
}


def _dpu_lead(loaded: Samples, baseline: str) -> Claim:
    text, paper = f"The engine on the DPU serves more than {SERIES[baseline]}", DPU_LEADS[baseline]
    if not loaded.where(series=baseline):
        return claims.needs_hardware(text, "{}–{}×".format(*paper), DEVICE)
    note = f"Both behind our gateway, over all chains and from {LEAST_CLIENTS} clients up."
    if loaded.where(series=ON_DPU):
        claim = claims.ratio(text, paper, loaded.ratio("rps", ON_DPU, baseline), note)
        return claims.only_on_hardware(loaded, DEVICE, claim, "a virtual DPU")
    note += boutique.with_ingress(loaded, baseline, "rps")
    note += " Table 2 judges the engine on the host, by the paper's own figures for it."
    claim = claims.ratio(text, paper, loaded.ratio("rps", "engine", baseline), note)
    return claims.stood_in(claim, DEVICE, "the engine on the host")


def _offload(busy: Samples) -> Claim:
    text = f"Above {LEAST_CLIENTS} clients the engine serves more on the DPU than on the host"
    if not busy.where(series=ON_DPU):
        return claims.needs_hardware(text, "1.3–1.8×", DEVICE)
    host = SK_MSG if busy.where(series=SK_MSG) else "engine"
    note = f"Against “{SERIES[host]}”. The paper's engine on the host is on SK_MSG."
    claim = claims.ratio(text, (1.3, 1.8), busy.ratio("rps", ON_DPU, host), note)
    return claims.only_on_hardware(busy, DEVICE, claim, "a virtual DPU")


def _more_cpu(loaded: Samples, baseline: str) -> Claim:
    text = f"{SERIES[baseline]} uses more CPU than the engine on the host, by up to"
    paper, reason = MORE_CPU[baseline]
    if not loaded.where(series=baseline):
        return claims.not_measured(text, f"{paper}×", boutique.NO_RDMA)
    most = loaded.extreme_ratio(max, CPU[0], baseline, "engine", over=["chain", "clients"])
    note = f"Gateway and engines, at equal numbers of clients and not equal throughput. {reason}"
    return claims.unless_emulated(loaded, "real CPUs", claims.ratio(text, paper, most, note))


def _steps(loaded: Samples) -> Iterator[Check]:
    """Each changes one thing."""
    for text, top, bottom in [
        ("The ingress's step: our gateway against nginx, on the same engine", "engine", "engine-k"),
        ("The ingress's step with both on F-Stack", "gateway-f", "engine-f"),
        ("The data plane's step behind nginx: against SPRIGHT-style", "engine-k", "spright-k"),
        ("The data plane's step behind nginx: against FUYAO-style", "engine-k", "fuyao-k"),
        ("The data plane's step behind nginx: against HTTP services", "engine-k", "http"),
        ("The channel's step: rings against SK_MSG, on the same engine", "engine", SK_MSG),
    ]:
        if loaded.where(series=bottom):
            yield claims.check(text, loaded.ratio("rps", top, bottom), note="In requests a second.")


def judge(samples: Samples) -> Iterator[Finding]:
    loaded = Samples(sample for sample in samples if sample["clients"] >= LEAST_CLIENTS)
    yield from (_more_cpu(loaded, baseline) for baseline in MORE_CPU)
    yield from (_dpu_lead(loaded, baseline) for baseline in DPU_LEADS)
    yield _offload(Samples(sample for sample in samples if sample["clients"] > LEAST_CLIENTS))
    yield from _steps(loaded)


def plot(samples: Samples) -> Figure:
    planes, steps = boutique.only(samples, *PLANES), boutique.only(samples, "engine", *PROXIED)
    rows = [
        [
            plots.Panel(title.format(name), own.where(chain=chain), boutique.CLIENTS, y, "linear")
            for chain, name in CHAINS.items()
        ]
        for title, own, y in [
            ("{}", planes, RATE),
            ("{}", planes, CPU),
            ("{}, by ingress", steps, RATE),
        ]
    ]
    return plots.panel_grid(rows, SERIES, share_y=True)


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
    link=LINK,
    caption=(
        "Throughput (top) and CPU (middle) of each data plane behind the same ingress, our "
        "gateway. The third row adds the other step: the same data planes behind nginx."
    ),
    revision=2,
    method=boutique.METHOD,
    needs=boutique.NEEDS,
    missing=boutique.MISSING,
    parameters={
        "clients": [1, 20, 40, 60, 80],
        "seconds": 0.9,
        "repeats": 5,
        "warm_up": 0.5,
        "emulated": boutique.EMULATED,
    },
    quick={
        "clients": [20, 80],
        "seconds": 0.2,
        "repeats": 7,
        "warm_up": 0.1,
        "emulated": boutique.EMULATED | {"clients": [80]},
    },
    axes=boutique.AXES,
    measures=dict([RATE, CPU, ("cpu_us_per_request", "CPU a request (µs)")]),
    measure=boutique.measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
