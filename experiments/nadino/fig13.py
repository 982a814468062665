"""Figure 13: latency and throughput of an echo behind each cluster ingress."""

from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Lab, Table, afresh, fstack_port, servers, wrk
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples
from offpath.targets import Service

from . import LINK, PAPER, ingress, sk_msg
from .ingress import SERIES

CLIENTS = ("clients", "Clients")
LATENCY = ("latency_ms", "Mean latency (ms)")
RATE = ("rps", "Requests a second")
#: Each baseline, our gateway on the same sockets, and the paper's largest ratio of their rates.
PAIRS = [("k-ingress", "gateway", 11.4), ("f-ingress", "gateway-f", 3.2)]

METHOD = """\
wrk runs one thread, keeps each client's connection open, and has 64 bytes echoed. Every ingress \
has one worker, so at most one core. Each repeat deploys all series anew, and they then take \
turns at each point, in shuffled order. All processes and wrk share this machine's cores.

The same function echoes behind each ingress, so only the way to it differs. Offpath's gateway \
ends HTTP at the edge and sends the request over the soft fabric, in place of RDMA, to the \
worker's engine. K-Ingress-style and F-Ingress-style are nginx, with no log and with keep-alive on \
both sides, which proxies HTTP to a gateway on the worker. In one further series a second nginx \
echoes by itself, to show how much of the baseline's cost is that gateway and function.

The paper runs its gateway on F-Stack, on a NIC. So does an inventory's ingress. On the local \
target F-Stack drives a tap device, where each packet costs a system call and also crosses the \
client's kernel stack, so it is slower than the kernel's own sockets. Each baseline is therefore \
compared with our gateway on the same sockets, device and settings. F-Stack polls a whole core, \
and is paused or stopped while another series has its turn."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    target, clients, seconds = lab.target, lab.parameters["clients"], lab.parameters["seconds"]
    with fstack_port.rig(target) as rig:
        services = ingress.deploy(lab, rig)
        origin = servers.nginx_origin(target, "nginx-server", "$args")
        server = Service(origin.url, {"function": origin.pids["proxy"]})
        services["nginx-only"] = servers.behind_nginx(target, "nginx-only", server)
        rig.warm_up(services, partial(ingress.warm_up, lab, clients=max(clients)))
        for point in lab.sweep(clients=clients, series=services):
            service, count = rig.turn(services[point["series"]]), point["clients"]
            sample = wrk.load(target, service, ingress.PATH, count, seconds, {}, False)
            yield point | sample | {"fidelity": target.fidelity}


def judge(samples: Samples) -> Iterator[Finding]:
    for baseline, ours, paper in PAIRS:
        text = f"The gateway serves more requests than {SERIES[baseline]}, by up to"
        if not samples.where(series=baseline):
            yield claims.not_measured(text, f"{paper}×", "F-Stack cannot run here.")
            continue
        most = samples.extreme_ratio(max, "rps", ours, baseline, over=["clients"])
        overall = samples.ratio("rps", ours, baseline).describe("×")
        note = (
            f"Over all loads it is {overall}. Both are on the same sockets, whereas the paper's "
            "gateway always has F-Stack on a NIC."
        )
        yield claims.unless_emulated(samples, "real CPUs", claims.ratio(text, paper, most, note))
        lag = samples.ratio("latency_ms", baseline, ours)
        yield claims.check(
            f"{SERIES[baseline]} takes longer than the gateway",
            lag,
            note="In a closed loop this is the ratio of rates again.",
            holds=lag.low > 1,
        )
    yield claims.check(
        "The gateway's rate against nginx in front of an nginx that echoes by itself",
        samples.ratio("rps", "gateway", "nginx-only"),
        note="Over all loads.",
    )


def plot(samples: Samples) -> Figure:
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
    link=LINK,
    caption="An echo of 64 bytes behind each ingress, which has one worker.",
    revision=2,
    method=METHOD,
    needs=ingress.NEEDS,
    parameters={"clients": [1, 4, 16, 64, 256], "seconds": 0.9, "repeats": 5, "warm_up": 0.5},
    quick={"clients": [1, 16, 64], "seconds": 0.3, "repeats": 6, "warm_up": 0.1},
    axes=dict([CLIENTS]),
    measures=dict([RATE, LATENCY, ("cpu_data_plane", "Data-plane CPU (% of a core)")]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
