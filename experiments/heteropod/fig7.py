"""Figure 7: microservices in a service mesh, with the proxies on the host or on the DPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath import apps, installation
from offpath.lab import Experiment, Lab, Table, sockets
from offpath.results import claims, estimates, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, mesh

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {
    "host": "All on the host",
    "dpu": "Whole pods on the DPU",
    "waypoint": "Waypoint offloaded",
    "both": "Waypoint and tunnel offloaded",
}
GRAPH = "boutique"
APPS = {"cipher": "Cipher", "template": "Template", "copy": "File copy", GRAPH: "Boutique"}
CLIENTS = ("clients", "Clients")
MEAN, TAIL = ("latency_ms", "Mean (ms)"), ("p99_ms", "99th percentile (ms)")
DEVICE = "a BlueField"

METHOD = f"""\
Three Python functions stand for FunctionBench's pyaes, chameleon and dd. Online Boutique's ten \
HTTP services stand for DeathStarBench: its product page makes eight calls among them, each \
through both proxies. One tunnel and one waypoint serve all of a series. The load is \
closed-loop, where the paper offers fixed rates. As in the paper, hetero-socket is off.

{mesh.METHOD}"""


def _route(app: str) -> tuple[str, str]:
    return ("frontend", "/product/KETTLE") if app == GRAPH else (mesh.FUNCTIONS, f"/{app}")


def measure(lab: Lab) -> Iterator[Sample]:
    rig, graph = mesh.Mesh(lab), list(apps.check(installation.example(GRAPH))["functions"])
    pods = {it: rig.deploy(it, it, sockets.Kernel(), graph) for it in SERIES}
    rig.settle()
    for app in lab.parameters["apps"]:
        rig.check(pods, *_route(app))
    for point in lab.sweep(
        app=lab.parameters["apps"], clients=lab.parameters["clients"], series=pods
    ):
        pod, seconds = pods[point["series"]], lab.parameters["seconds"]
        found = rig.load(pod, *_route(point["app"]), point["clients"], seconds)
        yield point | found | {"fidelity": lab.target.fidelity}


def judge(samples: Samples) -> Iterator[Claim]:
    alone = samples.where(clients=1)
    functions, graph = Samples(it for it in alone if it["app"] != GRAPH), alone.where(app=GRAPH)
    note = f"With one client. {mesh.STAND_IN}"
    for series, paper, bound in [("waypoint", "under 5%", 1.05), ("both", "1–2%", 1.02)]:
        text = f"{SERIES[series]}: functions take little longer than on the host"
        slower = functions.ratio("latency_ms", series, "host")
        yield claims.within(text, paper, slower, at_most=bound, unit="×", note=note)
    split, host = (graph.where(series=it) for it in ("waypoint", "host"))
    cost = estimates.difference(*([it["latency_ms"] for it in own] for own in (host, split)))
    text = "Waypoint offloaded: the graph takes little longer than on the host"
    yield claims.within(text, "under 1.2 ms", cost, at_most=1.2, unit=" ms", note=note)

    crowded = samples.where(app="cipher", clients=samples.distinct("clients")[-1])
    stated: list[tuple[str, float | tuple[float, float], Samples]] = [
        (
            "Functions take less time split than whole on the DPU, at best",
            0.4,
            functions,
        ),
        ("The graph takes less time split than whole on the DPU", (0.26, 0.71), graph),
        ("70 instances under load take less time split than whole", 0.61, crowded),
    ]
    for text, share, own in stated:
        claim = claims.ratio(text, share, own.ratio("latency_ms", "waypoint", "dpu"))
        yield claims.only_on_hardware(samples, DEVICE, claim)


def plot(samples: Samples) -> "Figure":
    shown = {title: own for app, title in APPS.items() if (own := samples.where(app=app))}
    rows = [
        [Panel(title, own, CLIENTS, y, log_y=True) for title, own in shown.items()]
        for y in (MEAN, TAIL)
    ]
    return plots.panel_grid(rows, SERIES)


def tabulate(samples: Samples) -> Table:
    alone = samples.where(clients=1)
    shown = {title: own for app, title in APPS.items() if (own := alone.where(app=app))}
    rows = [
        [label]
        + [significant(it.where(series=series).mean("latency_ms").value) for it in shown.values()]
        for series, label in SERIES.items()
    ]
    return Table("Mean latency with one client, in milliseconds", ["", *shown], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig7",
    title="Microservices in a service mesh",
    source=f"{PAPER}, §5.1.",
    method=METHOD,
    needs=[*mesh.NEEDS, "offpath-boutique-http"],
    stays_here=True,
    parameters={"apps": list(APPS), "clients": [1, 4, 16], "seconds": 0.5, "repeats": 6},
    quick={"apps": ["cipher", GRAPH], "clients": [1, 4], "seconds": 0.2, "repeats": 16},
    missing={"70 instances": "that is a test of a DPU's added capacity, and needs one."},
    axes=dict([CLIENTS, ("app", "Application")]),
    measures=dict([MEAN, TAIL, ("rps", "Requests a second")]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
