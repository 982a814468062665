"""Figure 8: where a request's time goes in the mesh, for a large and a small application."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, sockets
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples

from . import PAPER, mesh, split
from .mesh import FUNCTIONS, Pod
from .split import LOCALHOST

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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

METHOD = f"""\
One client calls a Python function: a cipher is the large one, and a greeting the small. Host and \
DPU have the whole pod there. Split has the waypoint on the DPU. With hetero-socket, the pod's \
three programs also run under the library, and wrk does not.

The application times itself. The network's parts are bare TCP round trips, taken straight after \
each sample between the same namespaces and with the same library: from wrk's to the tunnel's for \
cross-node, and on to the waypoint's and then the application's for in-node. The proxies' part is \
what remains, so it includes wrk's own time, and waking cores that have idled.

{mesh.METHOD}"""


def _hops(rig: mesh.Mesh, probe: sockets.Probe, name: str, pod: Pod) -> list[tuple[list[str], str]]:
    """Starts an echo beside each of the pod's programs. Gives its caller's prefix, and address."""
    hops, caller, host = [], rig.client.prefix, pod.address
    for space in pod.spaces:
        port = next(rig.ports)
        echo = [*pod.path.prefix, *probe.command("serve", f"0.0.0.0:{port}")]
        space.start(f"{name}-echo{port}", echo, [port])
        hops.append((caller, f"{host}:{port}"))
        caller, host = [*space.prefix, *pod.path.prefix], LOCALHOST
    return hops


def _busy(pod: Pod) -> tuple[int, float]:
    said = json.loads(pod.spaces[-1].fetch(f"http://{LOCALHOST}:{pod.ports[FUNCTIONS][-1]}/busy"))
    return said["requests"], said["seconds"]


def measure(lab: Lab) -> Iterator[Sample]:
    target, seconds = lab.target, lab.parameters["seconds"]
    rig, probe, broker = mesh.Mesh(lab), sockets.Probe(target), split.broker(target)
    pods = {
        series: rig.deploy(series, it, broker if series == "socket" else sockets.Kernel())
        for series, it in PLACEMENTS.items()
    }
    hops = {series: _hops(rig, probe, series, pod) for series, pod in pods.items()}
    rig.settle()
    for route in ROUTES.values():
        rig.check(pods, FUNCTIONS, route)

    for point in lab.sweep(app=APPS, series=SERIES):
        pod = pods[point["series"]]
        before = _busy(pod)
        found = rig.load(pod, FUNCTIONS, ROUTES[point["app"]], 1, seconds)
        requests, busy = (now - then for now, then in zip(_busy(pod), before, strict=True))
        cross_node, *in_node = (
            float(target.run([*caller, *probe.command("latency", at, MESSAGE_BYTES, seconds / 10)]))
            for caller, at in hops[point["series"]]
        )
        total, app = 1e3 * found["latency_ms"], 1e6 * busy / requests
        yield point | {
            "latency_us": total,
            "app_us": app,
            "proxies_us": total - app - sum(in_node) - cross_node,
            "in_node_us": sum(in_node),
            "cross_node_us": cross_node,
            "errors": found["errors"],
            "fidelity": target.fidelity,
        }


def judge(samples: Samples) -> Iterator[Claim]:
    large, small = (samples.where(app=it) for it in APPS)
    text = "Large: a split pod is as fast as the host"
    slower = large.ratio("latency_us", "netns", "host")
    yield claims.within(text, "almost the same", slower, at_most=1.05, unit="×", note=mesh.STAND_IN)
    gain = large.ratio("latency_us", "netns", "socket")
    text = "Large: hetero-socket changes little"
    yield claims.within(text, "little improvement", gain, at_least=0.95, at_most=1.1, unit="×")
    penalty = small.ratio("latency_us", "netns", "host")
    yield claims.ratio("Small: a split pod is slower than the host", 1.16, penalty, mesh.STAND_IN)
    yield claims.within(
        "Small: hetero-socket removes that penalty",
        "better than the host",
        small.ratio("latency_us", "socket", "host"),
        at_most=1,
        unit="×",
        note="Its latency against the host's. Memory is shared here, where a BlueField has RDMA.",
    )
    text = "Large: a split pod is faster than a whole one on the DPU"
    faster = claims.ratio(text, 2, large.ratio("latency_us", "dpu", "netns"))
    yield claims.only_on_hardware(samples, "a BlueField", faster)


def plot(samples: Samples) -> "Figure":
    parts = Samples(
        {"app": row["app"], "set_up": row["series"], "series": part, "us": row[part]}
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
    method=METHOD,
    needs=[*mesh.NEEDS, sockets.PROGRAM, "cc"],
    stays_here=True,
    parameters={"seconds": 0.8, "repeats": 8},
    quick={"seconds": 0.2, "repeats": 24},
    axes={"app": "Application"},
    measures={"latency_us": "Latency (µs)"} | {it: f"{label} (µs)" for it, label in PARTS.items()},
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
