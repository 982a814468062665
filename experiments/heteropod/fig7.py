"""Figure 7: microservices in a service mesh, with the proxies on the host or on the DPU."""

from collections.abc import Iterator

from offpath import apps, installation
from offpath.lab import Experiment, Lab, Table, afresh, open_loop, sockets
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Bars
from offpath.results.samples import Sample, Samples
from offpath.targets import Service

from . import LINK, PAPER, mesh, split

SERIES = {
    "host": "All on the host",
    "dpu": "Whole pods on the DPU",
    "waypoint": "Waypoint offloaded",
    "both": "Waypoint and tunnel offloaded",
}
GRAPH = "boutique"
APPS = {"cipher": "Cipher", "template": "Template", "copy": "File copy", GRAPH: "Boutique"}
RATE = ("rate", "Offered (requests/s)")
MEAN, TAIL = ("latency_ms", "Mean latency (ms)"), ("p99_ms", "99th percentile (ms)")
#: The paper raises the rate for this function, in these series only.
LOADED_APP, LOADED_SERIES = "cipher", ("dpu", "waypoint")
#: Long enough to open the connections through both proxies.
WARM_UP_S = 0.06

METHOD = f"""\
Three Python functions stand for FunctionBench's pyaes, chameleon and dd. Online Boutique's ten \
HTTP services stand for DeathStarBench: its product page makes eight calls among them, each \
through both proxies. One tunnel and one waypoint serve all of a series. As in the paper, \
hetero-socket is off.

Requests are offered at a fixed rate, and each one's latency counts from when it was due. Every \
application gets the lowest rate. The cipher also gets the higher ones, whole on the DPU and with \
its waypoint offloaded, as one instance where the paper has 70. In a sample of fewer than 100 \
requests, the 99th percentile is the slowest.

{mesh.METHOD}"""


def _route(app: str) -> tuple[str, str]:
    return ("frontend", "/product/KETTLE") if app == GRAPH else (mesh.FUNCTIONS, f"/{app}")


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    rig, graph = mesh.Mesh(lab), list(apps.check(installation.example(GRAPH))["functions"])
    pods = {it: rig.deploy(it, it, sockets.Kernel(), graph) for it in SERIES}
    rig.settle()
    for app in lab.parameters["apps"]:
        rig.check(pods, *_route(app))
    rates = lab.parameters["rates"]
    for point in lab.sweep(app=lab.parameters["apps"], rate=rates, series=pods):
        app, rate, series = point["app"], point["rate"], point["series"]
        if rate == min(rates) or (app == LOADED_APP and series in LOADED_SERIES):
            service, route = _route(app)
            report = open_loop.load(
                lab.target,
                Service(pods[series].url(service)),
                route,
                rate=rate,
                seconds=lab.parameters["seconds"],
                warm_up=WARM_UP_S,
                prefix=rig.client.prefix,
            )
            yield point | report.as_sample()


def _parts(samples: Samples) -> tuple[Samples, Samples, Samples]:
    """The functions and the graph at the lowest rate, and the series that get every rate."""
    light = samples.where(rate=samples.distinct("rate")[0])
    loaded = Samples(it for it in samples.where(app=LOADED_APP) if it["series"] in LOADED_SERIES)
    return Samples(it for it in light if it["app"] != GRAPH), light.where(app=GRAPH), loaded


def _against_the_dpu(text: str, paper: float | tuple[float, float], here: Estimate) -> Claim:
    return claims.stood_in(claims.ratio(text, paper, here), split.DEVICE, split.STAND_IN)


def judge(samples: Samples) -> Iterator[Finding]:
    functions, graph, loaded = _parts(samples)
    if functions:
        note = f"The geometric mean over the functions. {mesh.IN_SOFTWARE}"
        for series, bound in [("waypoint", 0.05), ("both", 0.02)]:
            text = f"{SERIES[series]}: functions take as long as on the host"
            slower = functions.ratio("latency_ms", series, "host")
            yield claims.ratio(text, 1, slower, note, tolerance=bound)
        text = "Functions take less time split than whole on the DPU, at best"
        best = functions.extreme_ratio(min, "latency_ms", "waypoint", "dpu", over=["app"])
        yield _against_the_dpu(text, 0.4, best)
    if graph:
        pairs = (graph.where(series=it).by_repeat("latency_ms") for it in ("waypoint", "host"))
        cost = estimates.mean([apart - whole for apart, whole in zip(*pairs, strict=True)])
        text = "Waypoint offloaded: the graph takes little longer than on the host"
        note = f"The cost grows with the calls, and this graph is ours. {mesh.IN_SOFTWARE}"
        yield claims.within(text, "under 1.2 ms", cost, at_most=1.2, unit=" ms", note=note)
        text = "The graph takes less time split than whole on the DPU"
        yield _against_the_dpu(text, (0.26, 0.71), graph.ratio("latency_ms", "waypoint", "dpu"))
    if loaded:
        text = "Over all rates, 70 instances take less time split than whole"
        claim = claims.ratio(text, 0.61, loaded.ratio("latency_ms", "waypoint", "dpu"))
        yield claims.stood_in(claim, split.DEVICE, f"one instance, and {split.STAND_IN}")


def plot(samples: Samples) -> Figure:
    functions, graph, loaded = _parts(samples)
    titles = {"Functions": functions, "Microservice graph": graph}
    panels = [Bars(title, own, ("app", APPS), MEAN) for title, own in titles.items() if own]
    rates = RATE[0], {it: f"{it:g}/s" for it in samples.distinct("rate")}
    panels += [Bars("Cipher, by offered rate", loaded, rates, y) for y in (MEAN, TAIL) if loaded]
    return plots.bar_grid([panels[:2], panels[2:]] if graph and loaded else [panels], SERIES)


def tabulate(samples: Samples) -> Table:
    light = samples.where(rate=(rate := samples.distinct("rate")[0]))
    shown = {title: own for app, title in APPS.items() if (own := light.where(app=app))}
    rows = [
        [label]
        + [significant(it.where(series=series).mean("latency_ms").value) for it in shown.values()]
        for series, label in SERIES.items()
    ]
    return Table(f"Mean latency at {rate} requests a second, in milliseconds", ["", *shown], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig7",
    title="Microservices in a service mesh",
    source=f"{PAPER}, §5.1.",
    link=LINK,
    method=METHOD,
    needs=[*mesh.NEEDS, "offpath-boutique-http", "offpath-load"],
    stays_here=True,
    parameters={"apps": list(APPS), "rates": [25, 50, 100, 200], "seconds": 2.0, "repeats": 6},
    quick={"rates": [25, 100, 200], "seconds": 0.4},
    missing={"70 instances": "that is a test of a DPU's added capacity, and needs one."},
    axes=dict([RATE, ("app", "Application")]),
    measures=dict([MEAN, TAIL, ("rps", "Requests a second")]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Above, each application's mean latency at the lowest rate. Below, the cipher's mean "
    f"and tail as the offered rate rises. The DPU is {split.STAND_IN}.",
    tabulate=tabulate,
    revision=2,
)
