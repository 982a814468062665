"""Table 4: the size of the image transformer on each back end, and the time to its first reply."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from offpath.lab import Experiment, Lab, Table, lambdas, load, servers
from offpath.lab.lambdas import Report, Server
from offpath.lab.worker import Worker
from offpath.results import Figure, claims
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import LINK, PAPER, backends, resources
from .backends import CONTAIN
from .resources import SERIES

NEEDS = [lambdas.RUNTIME, load.PROGRAM, "memcached", "python3", "runc", "tar", "ldd"]
MEASURES = {"start_ms": "Start-up time (ms)", "size_mib": "Size (MiB)"}
PAPERS = {
    "start_ms": {"lambda": 19_800, "python": 5_000, "container": 31_700},
    "size_mib": {"lambda": 11, "python": 17, "container": 153},
}
#: For the client to start, so that this is not timed.
HEAD_START_S = 0.2
_UNPACK = (
    'mkdir "$0" && tar --extract --no-same-owner --file="$0.tar" --directory="$0" && exec "$@"'
)
#: Prints the time on the client's clock, and becomes the command that follows.
_STAMP = """\
import os, sys, time
print("began:", time.monotonic_ns(), flush=True)
os.execvp(sys.argv[1], sys.argv[1:])"""

METHOD = """\
Each back end is an uncompressed tar file on the worker's host, which has the client too. A \
start lasts from the command that unpacks and launches it until a waiting client has its first \
right reply, so nothing is downloaded and no orchestrator or gateway takes part.

The lambda's file has the program and the whole runtime, for the paper's firmware. It starts DPDK \
on a memif and compiles the program to machine code, where the paper's flashes a NIC. Bare metal's \
has the Python service and numpy. Those two take DPDK and Python from the machine. The container's \
has the service, numpy, Python and its libraries, and is the root for runc. The paper does not \
have the native service, which is the load generator's executable."""


def _start_ms(target: Target, client: list[str], root: Path, command: list[str]) -> float:
    target.start("client", client)
    time.sleep(HEAD_START_S)
    target.start(root.name, ["python3", "-Sc", _STAMP, "sh", "-c", _UNPACK, str(root), *command])
    began = int(target.await_output(root.name, r"began: (\d+)\n"))
    replied = Report.read(target.await_output("client", r"(report: .*)\n")).first_reply_ns
    for name in ("client", root.name):
        target.stop(name)
    target.run(["rm", "-r", str(root)])
    assert replied
    return (replied - began) / 1e6


def measure(lab: Lab) -> Iterator[Sample]:
    worker = Worker(lab.target, uses_dpu=False)
    worker.need(target := worker.host, NEEDS)
    backends.need_containers(target)
    memcached, grey, dpdk = (
        servers.memcached(target),
        lambdas.grey(target)["grey"],
        lambdas.with_dpdk(target),
    )
    packer, service_file = (backends.script(target, it) for it in ("artefacts.py", "service.py"))
    order = [target.own_folder, lambdas.RUNTIME, load.PROGRAM, grey["lambda"], service_file]
    packed = json.loads(target.run([*dpdk, "python3", packer, *order]).splitlines()[-1])
    python = [packed["interpreter"], "-S"]
    calls = lambdas.write_calls(target, "grey", backends.calls("grey", lab.seed))
    for point in lab.sweep(workload=["grey"], series=SERIES):
        series, address = point["series"], target.reserve_address()
        server, root = Server(address, "http"), Path(target.own_folder, series)
        service = ["app/service.py", address, memcached]
        match series:
            case "lambda":
                server = Server(lambdas.STATION, lambdas.memif(target, "lambda"))
                own = {"grey": grey | {"lambda": str(root / "grey.wasm")}}
                runtime, *arguments = lambdas.command(target, "lambda", own, server.port)
                command = [f"{root}/bin/{runtime}", *arguments]
            case "python":
                command = [*python, f"{root}/{service[0]}", *service[1:]]
            case "container":
                command = [*CONTAIN, f"--root={root}", "--", *python, *service]
            case _:
                native = [f"{root}/{load.PROGRAM}", "lambda-baseline", address]
                command = [*native, f"--memcached={memcached}"]
        yield point | {
            "start_ms": _start_ms(target, [*dpdk, *server.client(calls, count=1)], root, command),
            "size_mib": packed[series] / 2**20,
            "program_bytes": packed["program"] if series == "lambda" else None,
            "fidelity": worker.fidelity,
        }


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    alone = samples.where(series="lambda").mean("program_bytes").value
    yield claims.ratio(
        "A lambda is smaller than the OpenFaaS-style container",
        13,
        samples.ratio("size_mib", "container", "lambda"),
        f"With the whole runtime. The program alone has {alone:,.0f} bytes.",
    )
    yield claims.ratio(
        "A lambda starts sooner than the OpenFaaS-style container",
        1 / (1 - 0.38),
        samples.ratio("start_ms", "container", "lambda"),
        "The paper's takes 38% less time.",
    )
    yield claims.ratio(
        "A lambda starts later than bare metal",
        4,
        samples.ratio("start_ms", "lambda", "python"),
        "The paper's lambda has to replace its NIC's firmware, and ours only starts a process.",
    )
    yield claims.check(
        "Bare metal's size, over a lambda's",
        samples.ratio("size_mib", "python", "lambda"),
        note="The paper calls them comparable, at 17 and 11 MiB. Most of ours is numpy.",
    )


def plot(samples: Samples) -> Figure:
    return resources.plot(samples, MEASURES, PAPERS)


def tabulate(samples: Samples) -> Table:
    return resources.tabulate("From a file to the first reply", samples, MEASURES, PAPERS)


EXPERIMENT = Experiment(
    id="lambda-nic/table4",
    title="Size and start-up time",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    caption="The time from a file on disk to the first reply, and the file's size, beside the "
    "paper's table. The paper's times include a download and an orchestrator.",
    method=METHOD,
    needs=NEEDS,
    needs_here=lambdas.NEEDS,
    parameters={"repeats": 10},
    quick={"repeats": 8},
    axes={"workload": "Workload"},
    measures=MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
