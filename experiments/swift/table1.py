"""Table 1: which schemes work on which kernels."""

import itertools
import sys
from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, handlers, verbs
from offpath.lab.handlers import OPERATIONS, SCHEMES, STARTS
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER

FUNCTIONS = [*(("swift", it) for it in STARTS), ("stock", "fork"), ("shared", "fork")]
SERIES = {f"{scheme}-{start}": f"{SCHEMES[scheme]}, {start}" for scheme, start in FUNCTIONS}
VERIFIED = ("verified", "Operations verified, of 3")

METHOD = """\
The same binaries and Python handlers run on two workers' hosts, each with its peer on the other. \
On the vm target the hosts boot the newest and the oldest kernel that is installed; on an \
inventory they keep their own. A handler moves 4 KiB of random bytes by WRITE, READ and SEND, and \
an operation counts if the same bytes come back. The paper tries Linux 4.15 to 6.2. Regions here \
are shared mappings, which a fork does not copy, so they need no copy-on-fork."""


def measure(lab: Lab) -> Iterator[Sample]:
    places = (verbs.CLIENT, verbs.SERVER)
    starts = handlers.chosen_starts(lab.parameters["starts"])
    functions = [it for it in FUNCTIONS if it[0] != "swift" or it[1] in starts]
    handlers.vary_kernels(lab.target, places)
    verbs.find_devices(lab.target, places)
    for node, other in itertools.permutations(places):
        app = handlers.App.deploy(lab.target, node, other, functions)
        kernel = lab.target.run(["uname", "-r"], place=node).strip()
        for repeat in range(lab.parameters["repeats"]):
            for function, report in zip(functions, app.call(functions, 0), strict=True):
                if "error" in report:
                    print(f"offpath: on Linux {kernel}, {report['error']}", file=sys.stderr)
                yield {
                    "kernel": f"Linux {kernel}",
                    "series": "-".join(function),
                    "repeat": repeat,
                    "verified": len(report.get("verified", [])),
                    "relayed": int(report.get("path") == "relayed"),
                    "errors": int("error" in report),
                }
        lab.on_progress(node.node + 1, len(places))


def _works(samples: Samples) -> bool:
    return samples.distinct("verified") == [len(OPERATIONS)]


def _percent_working(samples: Samples, scheme: str) -> float:
    kernels = Samples(row for row in samples if row["series"].startswith(scheme)).split("kernel")
    return 100 * sum(map(_works, kernels)) / len(kernels)


def judge(samples: Samples) -> Iterator[Finding]:
    text, paper = "Swift needs no particular kernel", "works on every kernel tried"
    kernels = samples.distinct("kernel")
    note = f"They are {' and '.join(kernels)}."
    if samples.where(relayed=1):
        note += " The driver refuses a forked child's sends, so INIT relayed its transfers."
    if len(kernels) < 2:
        yield claims.not_measured(text, paper, f"Both hosts have {kernels[0]}.")
    else:
        here = estimates.exact(_percent_working(samples, "swift"))
        yield claims.within(text, paper, here, at_least=100, unit="%", note=note)
    stock = _percent_working(samples, "stock")
    text = "Stock verbs work on every kernel tried"
    yield claims.check(text, estimates.exact(stock), "%", holds=stock == 100)


def plot(samples: Samples) -> Figure:
    kernels = {it: it for it in samples.distinct("kernel")}
    figure = plots.bar_grid([[plots.Bars("", samples, ("kernel", kernels), VERIFIED)]], SERIES)
    figure.axes[0].set_yticks(range(len(OPERATIONS) + 1))
    return figure


def tabulate(samples: Samples) -> Table:
    def cell(own: Samples) -> str:
        return ("works" if _works(own) else "fails") + (", relayed" if own.where(relayed=1) else "")

    present = [it for it in SERIES if samples.where(series=it)]
    rows = [
        [kernel, *(cell(samples.where(kernel=kernel, series=it)) for it in present)]
        for kernel in samples.distinct("kernel")
    ]
    return Table("READ, WRITE and SEND", ["Kernel", *(SERIES[it] for it in present)], rows)


EXPERIMENT = Experiment(
    id="swift/table1",
    title="Compatibility with kernel versions",
    source=f"{PAPER}, §5.5.",
    link=LINK,
    method=METHOD,
    needs=handlers.NEEDS,
    targets=("vm", "inventory"),
    parameters={"starts": list(STARTS), "repeats": 3},
    quick={"repeats": 1},
    missing={"KRCore": "its kernel module is not rebuilt; the KRCore-style broker needs none."},
    measures=dict([VERIFIED]),
    measure=measure,
    judge=judge,
    plot=plot,
    caption="How many of WRITE, READ and SEND came back with the right bytes, for each kernel "
    "and scheme.",
    tabulate=tabulate,
)
