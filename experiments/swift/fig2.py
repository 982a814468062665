"""Figure 2: where the time goes as a process sets up an RDMA connection."""

from collections.abc import Iterator

from offpath.lab import Experiment, Lab, Table, verbs
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Finding
from offpath.results.estimates import Estimate, significant
from offpath.results.plots import Bars, Published
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, control_plane
from .control_plane import OPEN, PATH, mean_us, on_mlx5

SERIES = {"user": "User space", "kernel": "Kernel"}
OPENING = ["ibv_get_device_list", OPEN]
#: The paper's milliseconds: in all, in user space, and in opening the device.
WHOLE_MS, USER_MS, OPEN_MS = 26.5, 23.4, 22.9
MEASURES = {"time_us": "Elapsed time (µs)", "cpu_us": "CPU time (µs)"}

METHOD = f"""\
{control_plane.METHOD}

Elapsed time is split as the paper's appears to be: the kernel's part is the commands to the RDMA \
drivers, and user space has the rest, with the files that it reads and maps. CPU time is split by \
the processor's mode. The kernel samples that at each tick, so it is rough for the short verbs."""


def measure(lab: Lab) -> Iterator[Sample]:
    lab = lab.adapted()
    verbs.find_devices(lab.target, [verbs.CLIENT])
    fidelity = verbs.mlx5_fidelity(lab.target)
    for point in lab.sweep(library=["stock"]):
        seed, count = lab.seed + point["repeat"], lab.parameters["rounds"]
        rounds = verbs.profile(lab.target, stock=True, rounds=count, seed=seed)["stock"]
        for verb in PATH:
            wall, driver = mean_us(rounds, verb, "wall"), mean_us(rounds, verb, "driver")
            for series, time in {"user": wall - driver, "kernel": driver}.items():
                times = {"time_us": time, "cpu_us": mean_us(rounds, verb, series)}
                yield point | {"series": series, "verb": verb, "fidelity": fidelity} | times


def _parts(samples: Samples, **part: str) -> Iterator[tuple[float, float]]:
    """For each repeat, the elapsed time in that part and in all."""
    own, whole = (it.by_repeat("time_us", sum) for it in (samples.where(**part), samples))
    return zip(own, whole, strict=True)


def _against_rest(samples: Samples, **part: str) -> Estimate:
    parts = _parts(samples, **part)
    return estimates.geometric_mean([own / (whole - own) for own, whole in parts])


def _percent(samples: Samples, **part: str) -> Estimate:
    return estimates.mean([100 * own / whole for own, whole in _parts(samples, **part)])


def judge(samples: Samples) -> Iterator[Finding]:
    for text, ms, part in [
        ("ibv_open_device takes longer than all other verbs together", OPEN_MS, {"verb": OPEN}),
        ("User space takes longer than the kernel", USER_MS, {"series": "user"}),
    ]:
        here, note = _against_rest(samples, **part), f"The paper's is {ms} of {WHOLE_MS} ms."
        yield on_mlx5(samples, claims.ratio(text, ms / (WHOLE_MS - ms), here, note))
    text = "Most of ibv_open_device's time is spent in user space"
    here = _percent(samples.where(verb=OPEN), series="user")
    yield on_mlx5(samples, claims.within(text, "over 80%", here, at_least=80, unit="%"))
    text = "The share of the time that goes to listing the devices"
    yield claims.check(text, _percent(samples, verb="ibv_get_device_list"), "%")


def plot(samples: Samples) -> Figure:
    labels = {verb: label.replace(" ", "\n") for verb, label in PATH.items()}
    rest = [verb for verb in PATH if verb not in OPENING]

    def panel(title: str, chosen: list[str], column: str) -> Bars:
        rows = (
            row | {"ms": row[column] / 1000} for row in map(dict, samples) if row["verb"] in chosen
        )
        y = ("ms", MEASURES[column].replace("µs", "ms"))
        paper = [Published("", OPEN, OPEN_MS)] if column == "time_us" else []
        return Bars(title, Samples(rows), ("verb", labels), y, is_stacked=True, paper=paper)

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
    link=LINK,
    method=METHOD,
    needs=[verbs.PROFILER],
    targets=("vm", "inventory"),
    parameters={"rounds": 100, "repeats": 10, "emulated": {"rounds": 8, "repeats": 6}},
    quick={"rounds": 20, "repeats": 5, "emulated": {"rounds": 2, "repeats": 3}},
    measures=MEASURES,
    measure=measure,
    judge=judge,
    plot=plot,
    caption="Each verb's time in a new process, first by where it elapses and then by the CPU's "
    "mode. Of single verbs, the paper's text gives only the time of opening the device.",
    tabulate=tabulate,
)
