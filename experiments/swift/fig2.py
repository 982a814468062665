"""Figure 2: where the time goes as a process sets up an RDMA connection."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from offpath.lab import Experiment, Lab, Table, load, verbs
from offpath.results import claims, estimates, plots
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Bars
from offpath.results.samples import Sample, Samples

from . import PAPER, control_plane
from .control_plane import DEVICE, PATH, mean_us

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SERIES = {"user": "User space", "kernel": "Kernel"}
OPENING = ["ibv_get_device_list", "ibv_open_device"]
MEASURES = {"time_us": "Elapsed time (µs)", "cpu_us": "CPU time (µs)"}

METHOD = f"""\
{control_plane.METHOD}

Elapsed time is split as the paper's appears to be: the kernel's part is the commands to the RDMA \
drivers, and user space has the rest, with the files that it reads and maps. CPU time is split by \
the processor's mode. The kernel samples that at each tick, so it is rough for the short verbs."""


def measure(lab: Lab) -> Iterator[Sample]:
    lab = lab.adapted()
    verbs.find_devices(lab.target, [verbs.CLIENT])
    for point in lab.sweep(library=["stock"]):
        seed, count = lab.seed + point["repeat"], lab.parameters["rounds"]
        rounds = verbs.profile(lab.target, stock=True, rounds=count, seed=seed)["stock"]
        for verb in PATH:
            wall, driver = mean_us(rounds, verb, "wall"), mean_us(rounds, verb, "driver")
            for series, time in {"user": wall - driver, "kernel": driver}.items():
                times = {"time_us": time, "cpu_us": mean_us(rounds, verb, series)}
                yield (
                    point
                    | {"series": series, "verb": verb, "fidelity": lab.target.fidelity}
                    | times
                )


def share(samples: Samples, column: str, values: list[str]) -> Estimate:
    """The percentage of the elapsed time that lies where `column` has one of `values`."""

    def of(repeat: Samples) -> float:
        part: float = sum(row["time_us"] for row in repeat if row[column] in values)
        return 100 * part / float(sum(row["time_us"] for row in repeat))

    return estimates.mean([of(samples.where(repeat=it)) for it in samples.distinct("repeat")])


def judge(samples: Samples) -> Iterator[Claim]:
    def most(text: str, paper: float, here: Estimate, note: str = "") -> Claim:
        least = paper * (1 - claims.TOLERANCE)
        return claims.within(text, f"{paper}%", here, at_least=least, unit="%", note=note)

    note = "The paper's is 22.9 of 26.5 ms, in ibv_open_device alone."
    yield most(
        "Finding and opening the device dominates", 86, share(samples, "verb", OPENING), note
    )
    alone = most("ibv_open_device alone dominates", 86, share(samples, "verb", OPENING[1:]))
    yield claims.only_on_hardware(samples, DEVICE, alone)
    user, kernel = (samples.where(series=it).mean("cpu_us").value for it in SERIES)
    note = "That is, outside commands to the RDMA drivers. The paper's is 23.4 of 26.5 ms."
    if user + kernel:
        note += f" By the CPU's mode, {user / (user + kernel):.0%} of the time here is the user's."
    yield most(
        "Most of the time is spent in user space", 88, share(samples, "series", ["user"]), note
    )


def plot(samples: Samples) -> "Figure":
    labels = {verb: label.replace(" ", "\n") for verb, label in PATH.items()}
    rest = [verb for verb in PATH if verb not in OPENING]

    def panel(title: str, chosen: list[str], column: str) -> Bars:
        rows = (
            row | {"ms": row[column] / 1000} for row in map(dict, samples) if row["verb"] in chosen
        )
        y = ("ms", MEASURES[column].replace("µs", "ms"))
        return Bars(title, Samples(rows), ("verb", labels), y, is_stacked=True)

    titles = {"time_us": "outside and in the driver", "cpu_us": "by the CPU's mode"}
    grid = [
        [panel(f"The device, {how}", OPENING, it), panel(f"The connection, {how}", rest, it)]
        for it, how in titles.items()
    ]
    return plots.bar_grid(grid, SERIES)


def tabulate(samples: Samples) -> Table:
    def cells(own: Samples) -> list[str]:
        means = (own.where(series=series).mean(it) for it in MEASURES for series in SERIES)
        return [significant(it.value) for it in means]

    header = ["Verb", "Outside the driver", "In the driver", "User CPU", "Kernel CPU"]
    rows = [[verb, *cells(samples.where(verb=verb))] for verb in PATH]
    return Table("Mean microseconds in each process", header, rows)


EXPERIMENT = Experiment(
    id="swift/fig2",
    title="The time of each control-plane verb",
    source=f"{PAPER}, §3.3.",
    method=METHOD,
    needs=[verbs.PROFILER],
    targets=("vm", "inventory"),
    parameters={"rounds": 100, "repeats": 10, "emulated": {"rounds": 8, "repeats": 6}},
    quick={"rounds": 20, "repeats": 3, "emulated": {"rounds": 2, "repeats": 3}},
    measures=MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
