"""Figure 7: microservices in a service mesh, with the proxies on the host or on the DPU."""

from collections.abc import Iterator

from offpath import apps, installation
from offpath.lab import Experiment, Lab, Table, afresh, open_loop, servers, sockets
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.estimates import significant
from offpath.results.plots import Bars
from offpath.results.samples import Sample, Samples
from offpath.targets import Service

from . import LINK, PAPER, mesh, split

SERIES = {
    "host": "All on the host",
    "dpu": "Whole pods on the DPU",
    "waypoint": "Waypoint offloaded",
    "both": "Waypoint and tunnel offloaded",
    "spread": "Whole pods on host and DPU",
}
GRAPH = "boutique"
APPS = {"cipher": "Cipher", "template": "Template", "copy": "File copy", GRAPH: "Boutique"}
RATE = ("rate", "Offered (requests/s)")
MEAN, TAIL = ("latency_ms", "Mean latency (ms)"), ("p99_ms", "99th percentile (ms)")
#: The cipher as many instances, which is all that the paper raises the rate for, and its series.
MANY, MANY_SERIES, PAPERS_INSTANCES = "many", ("spread", "waypoint"), 70
BALANCER_PORTS = dict(zip(MANY_SERIES, mesh.PORTS, strict=False))
#: Long enough to open the connections through both proxies.
WARM_UP_S = 0.06

METHOD = f"""\
Three Python functions stand for FunctionBench's pyaes, chameleon and dd. Online Boutique's ten \
HTTP services stand for DeathStarBench: its product page makes eight calls among them, each \
through both proxies. One tunnel and one waypoint serve all of a series. As in the paper, \
hetero-socket is off.

Requests are offered at a fixed rate, and each one's latency counts from when it was due. Every \
application gets the lowest rate. The cipher also runs as many pods, among which nginx \
chooses at random, and then gets every rate. Those pods are either split, or whole and dealt to \
host and DPU in proportion to their cores. Unlike the paper's, they have no CPU limits. In a \
sample of fewer than 100 requests, the 99th percentile is the slowest.

{mesh.METHOD}"""


def _route(app: str) -> tuple[str, str]:
    return ("frontend", "/product/KETTLE") if app == GRAPH else (mesh.FUNCTIONS, f"/{app}")


def _many(lab: Lab, rig: mesh.Mesh, series: str) -> Service:
    count, worker = lab.parameters["instances"], rig.worker
    host, dpu = (int(it.run(["nproc"])) for it in (worker.host, worker.dpu))
    on_dpu, pods = round(count * dpu / (host + dpu)), {}
    for number in range(count):
        placement = series if series in mesh.PLACEMENTS else "dpu" if number < on_dpu else "host"
        pods[str(number)] = rig.deploy(f"{series}{number}", placement, sockets.Kernel())
        rig.settle()
    rig.check(pods, *_route("cipher"))
    upstreams = [Service(it.url(mesh.FUNCTIONS)).address for it in pods.values()]
    name, address = f"{series}-balancer", f"{split.LOCALHOST}:{BALANCER_PORTS[series]}"
    config = servers.balancer_config(name, address, upstreams)
    rig.client.start(
        name, servers.nginx_command(lab.target, name, config), [BALANCER_PORTS[series]]
    )
    rig.client.settle()
    return Service(f"http://{address}")


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    rig, graph = mesh.Mesh(lab), list(apps.check(installation.example(GRAPH))["functions"])
    rig.worker.need(rig.worker.caller, ["nginx"])
    pods = {it: rig.deploy(it, it, sockets.Kernel(), graph) for it in mesh.PLACEMENTS}
    rig.settle()
    chosen, rates, instances = (lab.parameters[it] for it in ("apps", "rates", "instances"))
    for app in chosen:
        rig.check(pods, *_route(app))
    many = {it: _many(lab, rig, it) for it in MANY_SERIES if instances}
    for point in lab.sweep(app=[*chosen, MANY], rate=rates, series=SERIES):
        app, rate, series = point["app"], point["rate"], point["series"]
        name, route = _route("cipher" if app == MANY else app)
        if app == MANY and series in many:
            service = many[series]
        elif app != MANY and rate == min(rates) and series in pods:
            service = Service(pods[series].url(name))
        else:
            continue
        report = open_loop.load(
            rig.client.target,
            service,
            route,
            rate=rate,
            seconds=lab.parameters["seconds"],
            warm_up=WARM_UP_S,
            prefix=rig.client.prefix,
            patience=lab.parameters.get("patience"),
        )
        facts = {"instances": instances if app == MANY else 1, "fidelity": rig.worker.fidelity}
        yield point | report.as_sample() | facts


def _parts(samples: Samples) -> tuple[Samples, Samples, Samples]:
    """The functions, the graph, and the many instances."""
    functions = Samples(it for it in samples if it["app"] not in {GRAPH, MANY})
    return functions, samples.where(app=GRAPH), samples.where(app=MANY)


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    functions, graph, many = _parts(samples)
    if functions:
        note = f"The geometric mean over the functions. {mesh.IN_SOFTWARE}"
        for series, bound in [("waypoint", 0.05), ("both", 0.02)]:
            text = f"{SERIES[series]}: functions take as long as on the host"
            slower = functions.ratio("latency_ms", series, "host")
            yield claims.ratio(text, 1, slower, note, tolerance=bound)
        text = "Functions take less time split than whole on the DPU, at best"
        best = functions.extreme_ratio(min, "latency_ms", "waypoint", "dpu", over=["app"])
        yield split.on_a_bluefield(samples, claims.ratio(text, 0.4, best))
    if graph:
        pairs = (graph.where(series=it).by_repeat("latency_ms") for it in ("waypoint", "host"))
        cost = estimates.mean([apart - whole for apart, whole in zip(*pairs, strict=True)])
        text = "Waypoint offloaded: the graph takes little longer than on the host"
        note = f"The cost grows with the calls, and this graph is ours. {mesh.IN_SOFTWARE}"
        yield claims.within(text, "under 1.2 ms", cost, at_most=1.2, unit=" ms", note=note)
        text = "The graph takes less time split than whole on the DPU"
        claim = claims.ratio(text, (0.26, 0.71), graph.ratio("latency_ms", "waypoint", "dpu"))
        yield split.on_a_bluefield(samples, claim)
    if many:
        text = f"Over all rates, {PAPERS_INSTANCES} instances take less time split than whole"
        note = f"There were {many.distinct('instances')[0]}."
        claim = claims.ratio(text, 0.61, many.ratio("latency_ms", "waypoint", "spread"), note)
        yield split.on_a_bluefield(samples, claim)


def plot(samples: Samples) -> Figure:
    functions, graph, loaded = _parts(samples)
    titles = {"Functions": functions, "Microservice graph": graph}
    panels = [Bars(title, own, ("app", APPS), MEAN) for title, own in titles.items() if own]
    rates = RATE[0], {it: f"{it:g}/s" for it in samples.distinct("rate")}
    panels += [
        Bars("Many ciphers, by offered rate", loaded, rates, y) for y in (MEAN, TAIL) if loaded
    ]
    return plots.bar_grid([panels[:2], panels[2:]] if graph and loaded else [panels], SERIES)


def tabulate(samples: Samples) -> Table:
    light = samples.where(rate=(rate := samples.distinct("rate")[0]))
    shown = {title: own for app, title in APPS.items() if (own := light.where(app=app))}
    rows = [
        [label]
        + [significant(it.where(series=series).mean("latency_ms").value) for it in shown.values()]
        for series, label in SERIES.items()
        if series in mesh.PLACEMENTS
    ]
    return Table(f"Mean latency at {rate} requests a second, in milliseconds", ["", *shown], rows)


EXPERIMENT = Experiment(
    id="heteropod/fig7",
    title="Microservices in a service mesh",
    source=f"{PAPER}, §5.1.",
    link=LINK,
    method=METHOD,
    needs=[*mesh.NEEDS, "offpath-boutique-http", "offpath-load", "nginx"],
    targets=split.TARGETS,
    vm_parts=split.VM_PARTS,
    parameters={
        "apps": list(APPS),
        "instances": PAPERS_INSTANCES,
        "rates": [25, 50, 100, 200],
        "seconds": 2.0,
        "repeats": 6,
        "emulated": {
            "instances": 2,
            "rates": [0.5, 1],
            "seconds": 4.0,
            "patience": 60,
            "repeats": 2,
        },
    },
    quick={"instances": 4, "rates": [25, 100, 200], "seconds": 0.4},
    axes=dict([RATE, ("app", "Application")]),
    measures=dict([MEAN, TAIL, ("rps", "Requests a second")]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Above, each application's mean latency at the lowest rate. Below, the mean and "
    f"the tail of many ciphers as the offered rate rises. {split.WHERE}",
    tabulate=tabulate,
    revision=3,
)
