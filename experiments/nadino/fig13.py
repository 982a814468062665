"""Figure 13: latency and throughput of an echo behind each cluster ingress."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, fstack, wrk
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, ingress, sk_msg
from .ingress import SERIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLIENTS = ("clients", "Clients")
LATENCY = ("latency_ms", "Mean latency (ms)")
RATE = ("rps", "Requests a second")
#: Each baseline, our gateway on the same sockets, and the paper's largest ratio of their rates.
PAIRS = [("k-ingress", "gateway", 11.4), ("f-ingress", "gateway-f", 3.2)]

METHOD = """\
wrk runs one thread, keeps each client's connection open, and has 64 bytes echoed. Every ingress \
has one worker, so at most one core. Within a repeat the series take turns at each point, in \
shuffled order. All processes and wrk share this machine's cores.

Offpath's gateway ends HTTP and sends the request over the soft fabric, in place of RDMA, to an \
engine and on to the function. K-Ingress and F-Ingress are nginx, with no log and with keep-alive \
on both sides, in front of a second nginx on kernel sockets that echoes by itself. So the \
baselines have one process behind the ingress where ours has two.

The paper runs its gateway on F-Stack, on a NIC. Here F-Stack drives a tap device, where each \
packet costs a system call and also crosses the client's kernel stack, so it is slower than the \
kernel's own sockets. Each baseline is therefore compared with our gateway on the same sockets, \
device and settings. F-Stack polls a whole core, and is paused while another series has its turn."""


def measure(lab: Lab) -> Iterator[Sample]:
    target, clients, seconds = lab.target, lab.parameters["clients"], lab.parameters["seconds"]
    with fstack.Rig(target) as rig:
        services = {"gateway": ingress.gateway(target), "k-ingress": ingress.k_ingress(target)}
        services |= ingress.on_fstack(lab, rig)
        for series, service in services.items():
            ingress.warm_up(lab, series, rig.turn(service), max(clients))
        for point in lab.sweep(clients=clients, series=services):
            service, count = rig.turn(services[point["series"]]), point["clients"]
            yield point | wrk.load(target, service, ingress.PATH, count, seconds, {}, False)


def judge(samples: Samples) -> Iterator[Claim]:
    for baseline, ours, paper in PAIRS:
        name = SERIES[baseline]
        faster = f"The gateway serves more requests than {name}, by up to"
        sooner = f"The gateway's latency is below that of {name}"
        if not samples.where(series=baseline):
            reason = "F-Stack cannot run here."
            yield claims.not_measured(faster, f"{paper}×", reason)
            yield claims.not_measured(sooner, f"{SERIES[ours]} < {name}", reason)
            continue
        ratios = {
            count: samples.where(clients=count).ratio("rps", ours, baseline)
            for count in samples.distinct("clients")
        }
        best = max(ratios, key=lambda count: ratios[count].value)
        overall = samples.ratio("rps", ours, baseline).describe("×")
        note = f"Both on the same sockets. The most is at {best}; over all loads it is {overall}."
        yield claims.ratio(faster, paper, ratios[best], note)
        yield claims.order(sooner, samples, "latency_ms", {ours: SERIES[ours], baseline: name})


def plot(samples: Samples) -> "Figure":
    latency = Panel("Latency", samples, CLIENTS, LATENCY, log_y=True)
    return plots.panel_grid([[latency, Panel("Throughput", samples, CLIENTS, RATE)]], SERIES)


def tabulate(samples: Samples) -> Table:
    loads = samples.distinct("clients")
    rows = [
        [label]
        + [significant(samples.where(series=name, clients=it).mean("rps").value) for it in loads]
        for name, label in sk_msg.measured(samples, SERIES).items()
    ]
    return Table("Requests a second", ["Clients", *map(str, loads)], rows)


EXPERIMENT = Experiment(
    id="nadino/fig13",
    title="Cluster ingress designs",
    source=f"{PAPER}, §4.1.3.",
    method=METHOD,
    needs=ingress.NEEDS,
    parameters={"clients": [1, 4, 16, 64, 256], "seconds": 0.9, "repeats": 5, "warm_up": 0.5},
    quick={"clients": [1, 16, 64], "seconds": 0.3, "repeats": 4, "warm_up": 0.1},
    axes=dict([CLIENTS]),
    measures=dict([RATE, LATENCY, ("cpu_data_plane", "Data-plane CPU (% of a core)")]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
