"""Figure 9: the program's instructions after each of the compiler's passes."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from offpath.base import lambda_compiler
from offpath.lab import Experiment, Lab, Table, afresh, lambdas, load
from offpath.lab.worker import Worker
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.estimates import exact
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, backends

#: Each includes those before it.
SERIES = {
    "naive": "Naive",
    "coalescing": "Lambda coalescing",
    "match-reduction": "Match reduction",
    "stratification": "Memory stratification",
}
SOURCES = ["kv_get", "kv_set", "web", "grey"]
PROGRAM = {"workloads": "Two key-value clients, a web server and an image transformer"}
INSTRUCTIONS = ("instructions", "Instructions")
PAPER_SAVING, PAPER_FINAL = 0.0956, 8050

METHOD = """\
One program holds the paper's four lambdas. It is written out after each pass, and the WebAssembly \
instructions of all its functions are counted in the binary, where the paper counts a Netronome \
core's. In the naive program each lambda is optimised by clang and stripped of dead code, but has \
its own copy of the library functions that it calls and of the parser for all four headers, and \
is found through a table.

Each step's program also serves its web server to one client, on the DPU if there is one. The mean \
latency is that of the whole round trip."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    target, worker = lab.target, Worker(lab.target, has_caller=True)
    nic, sources = backends.Nic(worker), [lambdas.source(it) for it in SOURCES]
    with tempfile.TemporaryDirectory() as folder:
        report = lambda_compiler.build(sources, Path(folder, "all.wasm"))
    counts = {it.pop("name"): it for it in report["steps"]}
    calls = lambdas.write_calls(target, "web", lambdas.web_calls())
    for point in lab.sweep(program=PROGRAM, series=SERIES):
        series = point["series"]
        later = [*SERIES][[*SERIES].index(series) + 1 :]
        code = lambdas.build("-DLAMBDA_TAG=0000", *(f"--skip={it}" for it in later), *sources)
        web = {
            "lambda": target.put(f"{series}.wasm", code),
            "entry": "web_server",
            "match": {"id": 0},
        }
        with nic.serve(series, {"web": web}) as server:
            latency = nic.load(server, calls, lab.parameters["seconds"], 1).latency_us
        yield point | counts[series] | {"latency_us": latency, "fidelity": worker.fidelity}


def _count(samples: Samples, series: str, column: str = "instructions") -> int:
    return int(samples.where(series=series).distinct(column)[0])


def judge(samples: Samples) -> Iterator[Finding]:
    naive, final = _count(samples, "naive"), _count(samples, "stratification")
    yield claims.ratio(
        "The naive program has more instructions than the optimised one",
        1 / (1 - PAPER_SAVING),
        exact(naive / final),
        f"The passes remove {1 - final / naive:.1%} of {naive:,} instructions, and the paper's "
        f"{PAPER_SAVING:.2%}. These lambdas are small beside the parser and the "
        "library, of which the naive program has a copy for each.",
    )
    text, times = "The passes lower a request's latency", ("naive", "stratification")
    pairs = zip(*(samples.where(series=it).by_repeat("latency_us") for it in times), strict=True)
    saved = estimates.mean([before - after for before, after in pairs])
    claim = claims.within(text, "by 6.3 µs", saved, at_least=6.3 / claims.SLACK, unit=" µs")
    yield claims.only_on_hardware(samples, "a SmartNIC", claim, "the runtime on a core of the host")
    for before, after in itertools.pairwise(SERIES):
        removed = _count(samples, before) - _count(samples, after)
        yield claims.check(
            f"{SERIES[after]} removes instructions",
            f"{removed:,}, or {removed / naive:.1%} of the naive program",
            holds=removed > 0,
        )


def plot(samples: Samples) -> Figure:
    paper = [
        plots.Published("naive", "workloads", PAPER_FINAL / (1 - PAPER_SAVING)),
        plots.Published("stratification", "workloads", PAPER_FINAL),
    ]
    bars = plots.Bars("After each pass", samples, ("program", PROGRAM), INSTRUCTIONS, paper=paper)
    return plots.bar_grid([[bars]], SERIES)


def tabulate(samples: Samples) -> Table:
    naive, columns = _count(samples, "naive"), ["instructions", "functions", "bytes"]
    rows = [
        [
            label,
            *(f"{_count(samples, series, column):,}" for column in columns),
            f"{1 - _count(samples, series) / naive:.1%}",
        ]
        for series, label in SERIES.items()
    ]
    header = ["Step", "Instructions", "Functions", "Bytes", "Instructions removed"]
    return Table("The program after each pass", header, rows)


EXPERIMENT = Experiment(
    id="lambda-nic/fig9",
    title="Instructions after each of the compiler's passes",
    source=f"{PAPER}, §6.4.",
    link=LINK,
    caption="WebAssembly instructions after each pass, beside the paper's Netronome instructions. "
    "It states the last count, and the saving that gives the first.",
    method=METHOD,
    needs=[lambdas.RUNTIME, load.PROGRAM],
    needs_here=lambdas.NEEDS,
    targets=backends.TARGETS,
    vm_parts=backends.VM_PARTS,
    parameters={"seconds": 0.5, "repeats": 8, "emulated": backends.EMULATED},
    quick={"seconds": 0.1, "repeats": 3},
    revision=2,
    measures=dict(
        [
            INSTRUCTIONS,
            ("functions", "Functions"),
            ("bytes", "Bytes"),
            ("latency_us", "Latency (µs)"),
        ]
    ),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
