"""Table 1: unmodified programs under hetero-socket."""

import json
import random
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, namespaces, servers, sockets
from offpath.lab.namespaces import Namespace
from offpath.lab.worker import Worker
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import LINK, PAPER, workloads

SERIES = {"kernel": "Kernel TCP", "socket": "hetero-socket"}
PROGRAMS = {
    "python3": "Python",
    "node": "Node.js",
    "nginx": "nginx",
    "haproxy": "HAProxy",
    "redis-server": "Redis",
    "memcached": "memcached",
    "envoy": "Envoy",
}
#: Those that the paper lists. It has Node.js as the runtime of Alexa.
LISTED = ("python3", "envoy", "node")
PORTS = {program: 8000 + number for number, program in enumerate(PROGRAMS)}
PROTOCOLS = {"redis-server": "redis", "memcached": "memcached"}
FILE, FILE_BYTES = "page.txt", 400_000
BYPASSED = ("bypassed", "Payload kept off loopback (%)")
RATE = ("mbps", "Payload (MB/s)")
GOAL = 99
NEEDS = [sockets.PROGRAM, *namespaces.NEEDS, *(it for it in PROGRAMS if it != "envoy")]

METHOD = f"""\
Each program serves a Python client, which has four threads. Each thread keeps one connection, \
and in a visit exchanges eight values of 1 B to 900 kB. Redis and memcached store and \
return them. Python and Node.js answer HTTP with the value reversed, and also send a file. nginx, \
with a master and two workers, sends that file by sendfile and passes the rest to the Python \
server. HAProxy, which splices, and Envoy pass everything to it. Every answer is checked.

A connection starts on the kernel, and moves to shared memory once it has been busy. So the first \
visits only warm it up, and the table shows what crossed loopback during them. Short connections \
stay on the kernel and are not measured here.

Each series has a network namespace of its own. The bytes on its loopback device, with their \
headers and on both sides of a proxy, are set against the payload that the client sent and \
received. A program works if its answers are right, are the same as on the kernel, and {GOAL}% of \
the payload stays off that device in every sample. The rates are those of the Python client, which \
is slower than most of the servers. The paper lists Python, Envoy and Alexa, which runs on \
Node.js, so only those three are scored."""


def _commands(target: Target) -> dict[str, list[str]]:
    port = {program: str(it) for program, it in PORTS.items()}
    at = {program: f"127.0.0.1:{it}" for program, it in PORTS.items()}
    origin = at["python3"]
    site = servers.site_config("nginx", at["nginx"], origin, FILE)
    return {
        "python3": [*workloads.command(target, "origin.py"), port["python3"]],
        "node": [*workloads.command(target, "origin.js"), port["node"]],
        "nginx": servers.nginx_command(target, "nginx", site),
        "haproxy": servers.haproxy_command(target, "proxy", {at["haproxy"]: origin}, splices=True),
        "redis-server": ["redis-server", "--port", port["redis-server"], "--save", ""],
        "memcached": ["memcached", "-l", "127.0.0.1", "-p", port["memcached"], "-u", "root"],
        "envoy": servers.envoy_command(target, "envoy", {at["envoy"]: origin}),
    }


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    worker = Worker(lab.target, uses_dpu=False)
    worker.need(target := worker.host, NEEDS)
    target.write(FILE, random.Random(lab.seed).randbytes(FILE_BYTES // 2).hex())
    commands = {name: it for name, it in _commands(target).items() if target.has(name)}
    if "envoy" not in commands:
        lab.missing["Envoy"] = "it is not on PATH."
    paths = {"kernel": sockets.Kernel(), "socket": sockets.Broker(target, "broker")}
    spaces = {series: Namespace(target, series) for series in SERIES}
    for series, space in spaces.items():
        for name, command in commands.items():
            space.start(f"{series}-{name}", [*paths[series].prefix, *command], [PORTS[name]])
        space.settle()

    customer = workloads.command(target, "customer.py")
    for point in lab.sweep(program=commands, series=SERIES):
        program, space = point["program"], spaces[point["series"]]
        order = [
            PROTOCOLS.get(program, "http"),
            PORTS[program],
            lab.parameters["warm_up"],
            lab.parameters["visits"],
            FILE,
        ]
        said = json.loads(space.run([*paths[point["series"]].prefix, *customer, *map(str, order)]))
        yield point | {
            "bypassed": max(0, 100 * (1 - said["loopback"] / said["payload"])),
            "mbps": said["payload"] / said["seconds"] / 1e6,
            "payload_bytes": said["payload"],
            "loopback_bytes": said["loopback"],
            "opening_mb": said["opening"] / 1e6,
            "answers": said["answers"],
            "errors": said["wrong"],
            # A number, since text would be taken for an axis.
            "digest": int(said["digest"][:12], 16),
        }


def _is_right(own: Samples) -> bool:
    return own.distinct("errors") == [0] and len(own.distinct("digest")) == 1


def _least_bypassed(own: Samples) -> float:
    return float(own.where(series="socket").distinct("bypassed")[0])


def judge(samples: Samples) -> Iterator[Finding]:
    for program, label in PROGRAMS.items():
        text, own = f"{label} runs unmodified on the fast path", samples.where(program=program)
        if not own:
            if program in LISTED:
                yield claims.not_measured(text, "supported", "It is not installed.")
            continue
        if _is_right(own):
            share = estimates.exact(_least_bypassed(own))
            note = "Of the payload stays off loopback in the worst sample. Every answer was right."
        else:
            share, note = estimates.exact(0), "Some answers were wrong, so no payload counts."
        if program in LISTED:
            yield claims.within(text, "supported", share, at_least=GOAL, unit="%", note=note)
        else:
            yield claims.check(text, share, "%", note, holds=share.value >= GOAL)


def plot(samples: Samples) -> Figure:
    shares = Samples(
        {**row, "share": 100 * row["loopback_bytes"] / row["payload_bytes"]} for row in samples
    )
    groups = ("program", PROGRAMS)
    crossed = plots.Bars("Bytes on loopback", shares, groups, ("share", "Of the payload (%)"))
    rate = plots.Bars("Rate", samples, groups, RATE, log_y=True)
    return plots.bar_grid([[crossed], [rate]], SERIES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [
            label,
            "the same" if _is_right(own) else "wrong",
            f"{_least_bypassed(own):.2f}%",
            f"{own.where(series='socket').distinct('opening_mb')[-1]:.1f} MB",
            own.ratio("mbps", "socket", "kernel").describe("×"),
        ]
        for program, label in PROGRAMS.items()
        if (own := samples.where(program=program))
    ]
    header = [
        "Program",
        "Answers",
        "Least kept off loopback",
        "Most on loopback while a connection warms up",
        "Rate against the kernel",
    ]
    return Table("Under hetero-socket", header, rows)


EXPERIMENT = Experiment(
    id="heteropod/table1",
    title="Unmodified programs under hetero-socket",
    source=f"{PAPER}, §6.2.",
    link=LINK,
    method=METHOD,
    needs=NEEDS,
    parameters={"warm_up": 8, "visits": 10, "repeats": 5},
    quick={"visits": 2, "repeats": 4},
    missing={"CNN image, Alexa": "those two functions are not rebuilt; their runtimes are here."},
    axes={"program": "Program"},
    measures=dict([BYPASSED, RATE]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Above, the bytes that still cross the kernel's loopback device, as a share of the "
    "client's payload. Below, the rate that the client reaches.",
    tabulate=tabulate,
    revision=3,
)
