"""Figure 6: stock and cached verbs, by the number of CPUs."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, load, verbs
from offpath.results import claims, plots
from offpath.results.claims import Claim
from offpath.results.estimates import significant
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples

from . import PAPER, control_plane
from .control_plane import DEVICE, PATH, mean_us

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {"stock": "Stock rdma-core", "cached": "With the cache"}
WHOLE = "critical path"

METHOD = f"""\
{control_plane.METHOD}

Stock and cached processes take turns, in shuffled order. The cached times include checking that \
the cache is still true of the host. Both series load the preload library, which times them. A \
process is confined to its CPUs by affinity, so it still sees the whole of /proc/cpuinfo, whereas \
the paper's containers see only their own CPUs. Counts above the machine's are left out."""


def measure(lab: Lab) -> Iterator[Sample]:
    lab = lab.adapted()
    most = verbs.offer_cpus(lab.target, max(lab.parameters["cpus"]))
    verbs.find_devices(lab.target, [verbs.CLIENT])
    for point in lab.sweep(cpus=sorted({min(it, most) for it in lab.parameters["cpus"]})):
        options = {"rounds": lab.parameters["rounds"], "seed": lab.seed + point["repeat"]}
        found = verbs.profile(lab.target, keep=True, cpus=point["cpus"], **options)
        for series, rounds in found.items():
            times = {verb: mean_us(rounds, verb, "wall") for verb in PATH}
            for verb, time in {**times, WHOLE: sum(times.values())}.items():
                where = {"series": series, "verb": verb, "fidelity": lab.target.fidelity}
                yield point | where | {"time_us": time}


def judge(samples: Samples) -> Iterator[Claim]:
    whole = samples.where(verb=WHOLE)
    gain = whole.ratio("time_us", "stock", "cached")
    note = "Without mlx5, the gain comes from loading one provider in place of all."
    yield claims.within(
        "The cache shortens the critical path", "shorter", gain, at_least=1, unit="×", note=note
    )
    text = "On mlx5, the stock critical path takes longer than the cached one"
    yield claims.only_on_hardware(samples, DEVICE, claims.ratio(text, 11.4, gain))

    text, cpus = "More CPUs do not speed stock verbs up", samples.distinct("cpus")
    if len(cpus) == 1:
        yield claims.not_measured(text, "no gain", f"only {cpus[0]} CPU was tried")
        return
    gain = whole.where(series="stock").ratio("time_us", cpus[0], cpus[-1], by="cpus")
    note = f"The speed-up from {cpus[0]} to {cpus[-1]} CPUs."
    yield claims.within(text, "no gain", gain, at_most=1 + claims.TOLERANCE, unit="×", note=note)


def plot(samples: Samples) -> "Figure":
    # Allocating a PD is too quick to show beside the rest.
    lines = {verb: verb for verb in PATH if verb != "ibv_alloc_pd"}
    lines[WHOLE] = "Critical path"

    def panel(series: str) -> Panel:
        rows = [row for row in samples.where(series=series) if row["verb"] in lines]
        own = Samples({**row, "series": row["verb"], "ms": row["time_us"] / 1000} for row in rows)
        return Panel(SERIES[series], own, ("cpus", "CPUs"), ("ms", "Time (ms)"), log_y=True)

    figure = plots.panel_grid([[panel(series) for series in SERIES]], lines)
    times = [row["time_us"] / 1000 for row in samples if row["verb"] in lines]
    for axes in figure.axes:
        axes.set_ylim(min(times) / 1.5, max(times) * 1.5)
    return figure


def tabulate(samples: Samples) -> Table:
    rows = [
        [
            verb,
            *(
                significant(samples.where(verb=verb, series=it).mean("time_us").value)
                for it in SERIES
            ),
        ]
        for verb in [*PATH, WHOLE]
    ]
    return Table("Mean microseconds, over all numbers of CPUs", ["Verb", *SERIES.values()], rows)


EXPERIMENT = Experiment(
    id="swift/fig6",
    title="Stock and cached verbs",
    source=f"{PAPER}, §5.2.",
    method=METHOD,
    needs=[verbs.PROFILER],
    targets=("vm", "inventory"),
    parameters={
        "cpus": [1, 2, 4, 8, 16, 32],
        "rounds": 20,
        "repeats": 10,
        "emulated": {"cpus": [1, 2, 4], "rounds": 4, "repeats": 8},
    },
    quick={"rounds": 5, "repeats": 3, "emulated": {"cpus": [1, 2], "rounds": 1, "repeats": 8}},
    axes={"cpus": "CPUs"},
    measures={"time_us": "Elapsed time (µs)"},
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
