"""Table 3: the CPU time and the memory that each back end takes for the image transformer."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.samples import Sample, Samples
from offpath.targets import Target

from . import PAPER, backends
from .backends import PARALLEL, WORKLOADS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {it: backends.SERIES[it] for it in ("lambda", "python", "container", "native")}
MEASURES = {
    "cpu": "CPU (% of a core)",
    "cpu_us": "CPU for each image (µs)",
    "memory_mib": "Peak memory (MiB)",
}

METHOD = f"""\
Images of 256 × 256 pixels are turned grey, with {PARALLEL} in flight. CPU time and peak resident \
memory are summed over a back end's processes. The container's include runc and the gateway. The \
runtime's are what a NIC would bear, and no other process on the host takes part. CPU is averaged \
over the client's whole run, with its start.

{backends.METHOD}"""


def _peak_mib(target: Target, pids: Sequence[int]) -> float:
    status = target.run(["cat", *(f"/proc/{pid}/status" for pid in pids)])
    return sum(map(int, re.findall(r"VmHWM:\s*(\d+) kB", status))) / 1024


def measure(lab: Lab) -> Iterator[Sample]:
    target = lab.target
    with backends.Rig(lab, {"grey": backends.calls("grey", lab.seed)}) as rig:
        rig.start(SERIES)
        for point in lab.sweep(workload=["grey"], series=SERIES):
            with rig.turn(point["series"]) as server:
                before, began = target.cpu_seconds(server.pids), time.monotonic()
                report = rig.load(server, "grey", PARALLEL)
                used, took = target.cpu_seconds(server.pids) - before, time.monotonic() - began
                memory = _peak_mib(target, server.pids)
            cpu = {"cpu": 100 * used / took, "cpu_us": 1e6 * used / report.checked}
            yield point | cpu | {"memory_mib": memory}


def judge(samples: Samples) -> Iterator[Claim]:
    text = "Lambdas take almost none of the host's CPU and memory"
    yield claims.needs_hardware(text, "0.1% and 0 MiB", "a BlueField")
    yield claims.ratio(
        "The runtime takes about as much memory as bare metal",
        1,
        samples.ratio("memory_mib", "lambda", "python"),
        "The runtime's would be the NIC's. Hugepages, if it has any, are not counted.",
    )
    note = "The paper's ratio is from its table, and its text says an order of magnitude."
    memory, cpu, each = (
        samples.ratio(it, "container", "python") for it in ("memory_mib", "cpu", "cpu_us")
    )
    yield claims.ratio("A container takes more memory than bare metal", 219.5 / 62.5, memory, note)
    note += f" For each image it takes {each.describe('×')} as much."
    yield claims.ratio("A container takes more CPU than bare metal", 13.7 / 9.2, cpu, note)


def plot(samples: Samples) -> "Figure":
    panels = [plots.Bars("", samples, ("workload", WORKLOADS), it) for it in MEASURES.items()]
    return plots.bar_grid([panels], SERIES)


def tabulate(samples: Samples) -> Table:
    rows = [
        [label, *(significant(samples.where(series=it).mean(column).value) for it in SERIES)]
        for column, label in MEASURES.items()
    ]
    return Table("Resources of each back end", ["", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="lambda-nic/table3",
    title="Resources for the image transformer",
    source=f"{PAPER}, §6.4.",
    method=METHOD,
    needs=backends.NEEDS,
    stays_here=True,
    parameters={"seconds": 2.0, "repeats": 5},
    quick={"seconds": 0.3, "repeats": 8},
    axes={"workload": "Workload"},
    measures=MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
