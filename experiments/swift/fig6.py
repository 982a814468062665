"""Figure 6: stock and cached verbs, by the number of CPUs."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, verbs
from offpath.results import Figure, claims, plots
from offpath.results.claims import Claim, Finding
from offpath.results.estimates import significant
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, control_plane
from .control_plane import OPEN, PATH, mean_us, on_mlx5

SERIES = {"stock": "Stock rdma-core", "cached": "With the cache"}
WHOLE = "critical path"
PUBLISHED_MS = {"stock": {WHOLE: 25, OPEN: 22.9}, "cached": {WHOLE: 2.2, OPEN: 1.8}}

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
    fidelity = verbs.mlx5_fidelity(lab.target)
    for point in lab.sweep(cpus=sorted({min(it, most) for it in lab.parameters["cpus"]})):
        options = {"rounds": lab.parameters["rounds"], "seed": lab.seed + point["repeat"]}
        found = verbs.profile(lab.target, keep=True, cpus=point["cpus"], **options)
        for series, rounds in found.items():
            times = {verb: mean_us(rounds, verb, "wall") for verb in PATH}
            for verb, time in {**times, WHOLE: sum(times.values())}.items():
                where = {"series": series, "verb": verb, "fidelity": fidelity}
                yield point | where | {"time_us": time}


def _more_cpus(stock: Samples) -> Claim:
    text, cpus = "More CPUs do not speed stock verbs up", stock.distinct("cpus")
    if len(cpus) == 1:
        return claims.not_measured(text, "no gain", f"Only {cpus[0]} CPU was tried.")
    gain = stock.ratio("time_us", cpus[0], cpus[-1], by="cpus")
    note = f"The speed-up from {cpus[0]} to {cpus[-1]} CPUs."
    return claims.within(text, "no gain", gain, at_most=1.1, unit="×", note=note)


def judge(samples: Samples) -> Iterator[Finding]:
    for verb, name, paper, note in [
        (WHOLE, "the critical path", 11.4, "Without mlx5, the gain is from loading one provider."),
        (OPEN, OPEN, 22.9 / 2.18, "The paper's goes from 22.9 to 2.18 ms (§3.3)."),
    ]:
        gain = samples.where(verb=verb).ratio("time_us", "stock", "cached")
        yield on_mlx5(samples, claims.ratio(f"The cache speeds {name} up", paper, gain, note))
    yield on_mlx5(samples, _more_cpus(samples.where(verb=WHOLE, series="stock")))


def plot(samples: Samples) -> Figure:
    # Allocating a PD is too quick to show beside the rest.
    lines = {verb: verb for verb in PATH if verb != "ibv_alloc_pd"}
    lines[WHOLE] = "Critical path"

    def panel(series: str) -> Panel:
        rows = [row for row in samples.where(series=series) if row["verb"] in lines]
        own = Samples({**row, "series": row["verb"], "ms": row["time_us"] / 1000} for row in rows)
        paper = [Published(verb, None, ms) for verb, ms in PUBLISHED_MS[series].items()]
        x, y = ("cpus", "CPUs"), ("ms", "Time (ms)")
        return Panel(SERIES[series], own, x, y, log_y=True, paper=paper)

    return plots.panel_grid([[panel(series) for series in SERIES]], lines, share_y=True)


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
    link=LINK,
    method=METHOD,
    needs=[verbs.PROFILER],
    targets=("vm", "inventory"),
    parameters={
        "cpus": [1, 2, 4, 8, 16, 32],
        "rounds": 20,
        "repeats": 10,
        "emulated": {"cpus": [1, 2, 4], "rounds": 4, "repeats": 8},
    },
    quick={"rounds": 5, "repeats": 5, "emulated": {"cpus": [1, 2], "rounds": 1, "repeats": 5}},
    axes={"cpus": "CPUs"},
    measures={"time_us": "Elapsed time (µs)"},
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Each verb's time and their sum, the critical path, without and with the cache.",
    tabulate=tabulate,
)
