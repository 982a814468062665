"""Figure 9: the program's instructions after each of the compiler's passes."""

import itertools
import json
from collections.abc import Iterator
from functools import cache

from offpath import installation
from offpath.base import lambda_compiler
from offpath.lab import Experiment, Lab, Table
from offpath.results import Figure, claims, plots
from offpath.results.claims import Finding
from offpath.results.estimates import exact
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER

#: Each includes those before it.
SERIES = {
    "naive": "Naive",
    "coalescing": "Lambda coalescing",
    "match-reduction": "Match reduction",
    "stratification": "Memory stratification",
}
SOURCES = ["kv_get.c", "kv_set.c", "web.c", "grey.c"]
PROGRAM = {"workloads": "Two key-value clients, a web server and an image transformer"}
INSTRUCTIONS = ("instructions", "Instructions")
PAPER_SAVING, PAPER_FINAL = 0.0956, 8050

METHOD = """\
One program holds the paper's four lambdas. It is written out after each pass, and the WebAssembly \
instructions of all its functions are counted in the binary, where the paper counts a Netronome \
core's. In the naive program each lambda is optimised by clang and stripped of dead code, but has \
its own copy of the library functions that it calls and of the parser for all four headers, and \
is found through a table."""


def measure(lab: Lab) -> Iterator[Sample]:
    sources = [installation.root() / "examples/lambda" / name for name in SOURCES]
    command = [
        lambda_compiler.PROGRAM,
        *lambda_compiler.arguments(sources, lab.target.write("all.wasm", "")),
    ]

    @cache
    def build(repeat: int) -> dict[str, Sample]:
        return {it.pop("name"): it for it in json.loads(lab.target.run(command))["steps"]}

    for point in lab.sweep(program=PROGRAM, series=SERIES):
        yield {**point, **build(point["repeat"])[point["series"]]}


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
    yield claims.needs_hardware("The passes lower a request's latency", "6.3 µs", "a Netronome NIC")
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
    needs=[lambda_compiler.PROGRAM, "clang"],
    stays_here=True,
    parameters={"repeats": 2},
    quick={},
    measures=dict([INSTRUCTIONS, ("functions", "Functions"), ("bytes", "Bytes")]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
