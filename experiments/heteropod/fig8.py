"""Figure 8: where a request's time goes in the mesh, for a large and a small application."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from offpath.lab import Experiment, Lab, Table, afresh, sockets
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import LINK, PAPER, mesh, split, workloads
from .mesh import FUNCTIONS, Pod
from .split import LOCALHOST

SERIES = {"host": "Host", "dpu": "DPU", "netns": "Split", "socket": "Split with hetero-socket"}
PLACEMENTS = {"host": "host", "dpu": "dpu", "netns": "waypoint", "socket": "waypoint"}
APPS = {"large": "Large application", "small": "Small application"}
ROUTES = {"large": "/cipher", "small": "/hello"}
PARTS = {
    "app_us": "Application",
    "proxies_us": "Proxies",
    "in_node_us": "In-node",
    "cross_node_us": "Cross-node",
}
#: About that of a request, and of its answer.
MESSAGE_BYTES = 64
#: A connection starts on the kernel. These requests bring it to shared memory, if it can go there.
WARM_UPS = 300
#: Below the ports that are intercepted.
FIRST_ECHO = 7000

Probes = Mapping[Target, sockets.Probe]

METHOD = f"""\
The paper names no rate, so a client keeps one request in flight to a Python function: a cipher is \
the large one, and a greeting the small. In every series, {WARM_UPS} small requests on the same \
connection come first and are not timed. Host and DPU have the whole pod there. Split has the \
waypoint on the DPU. With hetero-socket, the pod's three programs also run under the library, and \
the client does not.

The application times itself. The network's parts are bare TCP round trips, taken straight after \
each sample between the same namespaces and with the same library: from the client's to the \
tunnel's for cross-node, and on to the waypoint's and then the application's for in-node. The \
proxies' part is what remains, so it includes the client's own time, and waking cores that have \
idled. The paper divides that part between the two proxies.

{mesh.METHOD}"""


def _hops(
    rig: mesh.Mesh, probes: Probes, name: str, pod: Pod
) -> list[tuple[Target, list[str], str]]:
    """Starts an echo beside each of the pod's programs. Gives who calls it, how, and where."""
    hops, caller, prefix, host = [], rig.client.target, rig.client.prefix, pod.address
    for port, space in enumerate(pod.spaces, FIRST_ECHO):
        echo = [*pod.path.prefix, *probes[space.target].command("serve", f"0.0.0.0:{port}")]
        space.start(f"{name}-echo{port}", echo, [port])
        hops.append((caller, prefix, f"{host}:{port}"))
        caller, prefix, host = space.target, [*space.prefix, *pod.path.prefix], LOCALHOST
    return hops


def _busy(pod: Pod) -> tuple[int, float]:
    said = json.loads(pod.spaces[-1].fetch(f"http://{LOCALHOST}:{pod.ports[FUNCTIONS]}/busy"))
    return said["requests"], said["seconds"]


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    rig, seconds = mesh.Mesh(lab), lab.parameters["seconds"]
    worker, broker = rig.worker, rig.machine.broker()
    probes = {it: sockets.Probe(it) for it in {worker.host, worker.dpu, worker.caller}}
    client = sockets.compiled(worker.caller, "caller", workloads.source("caller.c"))
    pods = {
        series: rig.deploy(series, it, broker if series == "socket" else sockets.Kernel())
        for series, it in PLACEMENTS.items()
    }
    hops = {series: _hops(rig, probes, series, pod) for series, pod in pods.items()}
    rig.settle()
    for route in ROUTES.values():
        rig.check(pods, FUNCTIONS, route)

    for point in lab.sweep(app=APPS, series=SERIES):
        pod = pods[point["series"]]
        before = _busy(pod)
        order = pod.address, pod.ports[FUNCTIONS], "/busy", WARM_UPS, ROUTES[point["app"]], seconds
        with pod.path.carrying():
            total = float(rig.client.run([client, *map(str, order)]))
        requests, busy = (now - then for now, then in zip(_busy(pod), before, strict=True))
        cross_node, *in_node = (
            float(
                it.run([*prefix, *probes[it].command("latency", at, MESSAGE_BYTES, seconds / 10)])
            )
            for it, prefix, at in hops[point["series"]]
        )
        app = 1e6 * busy / requests
        yield point | {
            "latency_us": total,
            "app_us": app,
            "proxies_us": total - app - sum(in_node) - cross_node,
            "in_node_us": sum(in_node),
            "cross_node_us": cross_node,
            "fidelity": worker.fidelity,
        }


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    large, small = (partial(samples.where(app=it).ratio, "latency_us") for it in APPS)
    text = "Large: hetero-socket changes a split pod's latency little"
    yield claims.ratio(text, 1, large("socket", "netns"), tolerance=0.1)
    yield claims.within(
        "Small: with hetero-socket, a split pod takes less time than the host",
        "better than the host",
        small("socket", "host"),
        at_most=1,
        unit="×",
        note="Where the DPU has the host's cores, the library has only the split's cost in "
        "software to make up for, and memory is shared. With a BlueField it uses RDMA.",
    )

    text = "Large: a split pod is faster than a whole one on the DPU"
    faster = claims.ratio(text, 2, large("dpu", "netns"))
    text = "Small: a split pod is faster than a whole one on the DPU"
    ahead = claims.within(text, "outperforms it", small("dpu", "netns"), at_least=1, unit="×")
    text = "Small: a split pod takes longer than the host, as its waypoint is on the DPU"
    note = "The penalty includes hetero-netns's path."
    penalty = claims.ratio(text, 1.16, small("netns", "host"), note)
    for claim in (faster, ahead, penalty):
        yield split.on_a_bluefield(samples, claim)

    note = "The paper finds them almost the same. That is scored in Figure 7."
    yield claims.check(
        "Large: a split pod's latency against the host's", large("netns", "host"), note=note
    )
    yield claims.check("Small: hetero-socket makes a split pod faster", small("netns", "socket"))


def plot(samples: Samples) -> Figure:
    parts = Samples(
        {**row, "set_up": row["series"], "series": part, "us": row[part]}
        for row in samples
        for part in PARTS
    )
    groups = "set_up", {name: label.replace(" with ", " with\n") for name, label in SERIES.items()}
    panels = [
        plots.Bars(title, parts.where(app=app), groups, ("us", "Latency (µs)"), is_stacked=True)
        for app, title in APPS.items()
    ]
    return plots.bar_grid([panels], PARTS)


def tabulate(samples: Samples) -> Table:
    rows = [
        [f"{title}, {label}"]
        + [
            significant(samples.where(app=app, series=series).mean(column).value)
            for column in [*PARTS, "latency_us"]
        ]
        for app, title in APPS.items()
        for series, label in SERIES.items()
    ]
    return Table("Mean latency in microseconds", ["", *PARTS.values(), "In all"], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig8",
    title="Where a request's time goes in the mesh",
    source=f"{PAPER}, §5.1.",
    link=LINK,
    method=METHOD,
    needs=[*mesh.NEEDS, sockets.PROGRAM],
    needs_here=["cc"],
    targets=split.TARGETS,
    vm_parts=split.VM_PARTS,
    parameters={"seconds": 0.8, "repeats": 16, "emulated": {"seconds": 2.0, "repeats": 2}},
    quick={"seconds": 0.2, "repeats": 12},
    axes={"app": "Application"},
    measures={"latency_us": "Latency (µs)"} | {it: f"{label} (µs)" for it, label in PARTS.items()},
    measure=measure,
    judge=judge,
    plot=plot,
    caption="The mean latency of one client's requests, divided by where the time goes. "
    f"{split.WHERE}",
    tabulate=tabulate,
    revision=3,
)
