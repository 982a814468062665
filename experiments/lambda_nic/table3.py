"""Table 3: the CPU time and the memory that each back end takes for the image transformer."""

import itertools
import re
import time
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, afresh, lambdas
from offpath.results import Figure, claims
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples
from offpath.targets import Target
from offpath.targets.target import own_pid

from . import LINK, PAPER, backends, resources
from .backends import PARALLEL
from .resources import SERIES

MEASURES = {
    "cpu": "CPU (% of the machine)",
    "cpu_us": "CPU for each image (µs)",
    "memory_mib": "Peak memory (MiB)",
}
#: The lambda's memory is the NIC's.
PAPERS = {
    "cpu": {"lambda": 0.1, "python": 9.2, "container": 13.7},
    "memory_mib": {"lambda": 63.2, "python": 62.5, "container": 219.5},
}

METHOD = f"""\
Images of 256 × 256 pixels are turned grey, with {PARALLEL} in flight. CPU time and peak resident \
memory are summed over a back end's processes. The container's include runc and the gateway. The \
runtime's are what a NIC would bear, and no other process on the host takes part. CPU is averaged \
over the client's whole run, with its start. `host_cpu` is how busy the whole host is meanwhile, \
which judges the lambdas on a real DPU.

{backends.METHOD}"""


def _peak_mib(machine: Target, pid: int) -> float:
    status = machine.run(["cat", f"/proc/{own_pid(pid)}/status"])
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))) / 1024


def _ticks(machine: Target) -> tuple[int, int]:
    """The whole machine's so far: the idle ones, and all."""
    columns = [*map(int, machine.run(["head", "-1", "/proc/stat"]).split()[1:9])]
    return columns[3] + columns[4], sum(columns)


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    with backends.Rig(lab, {"grey": backends.calls("grey", lab.seed)}) as rig:
        rig.start(SERIES)
        target, host = lab.target, rig.worker.host
        for point in rig.sweep(workload=["grey"], series=SERIES):
            with rig.turn(point["series"]) as server:
                processes, ticks = rig.processes[point["series"]], _ticks(host)
                before, began = target.cpu_seconds(server.pids), time.monotonic()
                report = rig.load(server, "grey", PARALLEL)
                used, took = target.cpu_seconds(server.pids) - before, time.monotonic() - began
                idle, every = (now - then for now, then in zip(_ticks(host), ticks, strict=True))
                memory = sum(itertools.starmap(_peak_mib, processes))
            cores = int(processes[0][0].run(["nproc"]))
            cpu = {"cpu": 100 * used / took / cores, "cpu_us": 1e6 * used / report.checked}
            yield point | cpu | {"memory_mib": memory, "host_cpu": 100 * (1 - idle / every)}


@claims.about_time
def judge(samples: Samples) -> Iterator[Finding]:
    own = samples.where(series="lambda")
    is_apart = all(it.get("fidelity") == "hardware" for it in own)
    lambda_cpu = own.mean("host_cpu" if is_apart else "cpu")
    text = "Lambdas take almost none of the host's CPU and memory"
    idle = claims.within(text, "0.1% of its CPU and 0 MiB", lambda_cpu, at_most=1, unit="%")
    alike = claims.ratio(
        "Lambdas take about as much NIC memory as bare metal takes host memory",
        1,
        samples.ratio("memory_mib", "lambda", "python"),
        "Hugepages, if the runtime has any, are not counted.",
        tolerance=0.25,
    )
    for claim in (idle, alike):
        yield claims.only_on_hardware(
            samples, "a SmartNIC", claim, "the runtime on a core of the host"
        )

    note = "The paper's ratio is from its table, and its text says an order of magnitude. "
    for column, name, cause in (
        ("memory_mib", "memory", "Ours has no Docker and no OpenFaaS."),
        ("cpu", "CPU", "Both services fill their core, so the difference is the gateway's."),
    ):
        yield claims.ratio(
            f"The OpenFaaS-style container takes more {name} than bare metal",
            PAPERS[column]["container"] / PAPERS[column]["python"],
            samples.ratio(column, "container", "python"),
            note + cause,
        )
    each = samples.ratio("cpu_us", "container", "python")
    yield claims.check("The container's CPU time for each image, over bare metal's", each)


def plot(samples: Samples) -> Figure:
    return resources.plot(samples, MEASURES, PAPERS)


def tabulate(samples: Samples) -> Table:
    return resources.tabulate("Resources of each back end", samples, MEASURES, PAPERS)


EXPERIMENT = Experiment(
    id="lambda-nic/table3",
    title="Resources for the image transformer",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    caption="What each back end takes under load, beside the paper's table. Its lambda's memory is "
    "on the NIC, and its host has 56 hardware threads.",
    revision=2,
    method=METHOD,
    needs=backends.NEEDS,
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={"seconds": 2.0, "repeats": 6, "emulated": backends.EMULATED},
    quick={"seconds": 0.4, "repeats": 6},
    axes={"workload": "Workload"},
    measures=MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
