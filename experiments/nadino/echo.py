"""An echo between two workers: the set-up that Figures 6, 11 and 12 share."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from offpath.lab import Lab, Table, load
from offpath.results import Figure, plots
from offpath.results.estimates import significant
from offpath.results.plots import Panel, Published
from offpath.results.samples import Sample, Samples
from offpath.targets.target import Fidelity

TARGETS = ("local", "vm", "inventory")
SIZE = ("size", "Payload (bytes)")
LATENCY = ("latency_us", "Mean latency (µs)")
RATE = ("rps", "Requests a second")
AXES = {"size": "Payload (bytes)", "in_flight": "Requests in flight"}
MEASURES = dict([LATENCY, RATE])

METHOD = """\
A client on one worker keeps a fixed number of requests in flight to a server on another, and \
checks both ends of each reply. Neither touches the bytes between. Each sample follows a warm-up a \
quarter as long. Each repeat deploys all series anew, and they then take turns at each point, in \
shuffled order.

The paper gives each process a core of its own and has 200 Gbit/s RNICs. On the local target all \
processes share this machine's cores, the engines run on the host, and the soft fabric's one copy \
from pool to pool stands in for RDMA, so a crossing takes far less than an RNIC's 4 µs. On vm the \
engines run in arm64 guests over Soft-RoCE, with TCP in place of Comch; there every ratio of times \
is the emulator's, and is not judged."""


def deploy(lab: Lab, name: str, **network: str) -> load.Clients:
    """The echo through two engines, with these settings of the manifest's `[network]`."""
    tenant = load.Tenant(max(lab.parameters["sizes"]), max(lab.parameters["in_flight"]))
    return load.through_engines(lab.target, name, {load.TENANT: tenant}, **network)


def every_load(lab: Lab) -> Iterable[tuple[int, int]]:
    return itertools.product(lab.parameters["sizes"], lab.parameters["in_flight"])


def sweep(
    lab: Lab, echoes: Mapping[str, load.Echo], loads: Iterable[tuple[int, int]], fidelity: Fidelity
) -> Iterator[Sample]:
    """Each of `loads` is a payload size and a number of requests in flight."""
    seconds, loads = lab.parameters["seconds"], sorted(set(loads))
    for echo in echoes.values():
        # The first use of each page of a pool is a fault.
        for heavy in {loads[-1], max(loads, key=lambda it: it[1])}:
            echo.run(load.Workload.steady(*heavy, seconds))
    for point in lab.sweep(load=loads, series=echoes):
        size, in_flight = point.pop("load")
        # A busy machine can stall for the whole of a short sample, which then gives no latency.
        for length in (seconds, 10 * seconds):
            report = echoes[point["series"]].run(load.Workload.steady(size, in_flight, length))
            if report.rps or report.errors:
                break
        where = {"size": size, "in_flight": in_flight, "fidelity": fidelity}
        yield point | where | report.as_sample()


def plot_by_size(
    samples: Samples,
    series: Mapping[str, str],
    log_y: bool = False,
    latencies: Sequence[Published] = (),
) -> Figure:
    most = max(samples.distinct("in_flight"))
    alone, loaded = samples.where(in_flight=1), samples.where(in_flight=most)
    panels = [
        Panel("One request in flight", alone, SIZE, LATENCY, log_y=log_y, paper=latencies),
        Panel(f"{most} in flight", loaded, SIZE, RATE, log_y=log_y),
    ]
    return plots.panel_grid([panels], series)


def tabulate(samples: Samples, series: Mapping[str, str]) -> Table:
    alone, sizes = samples.where(in_flight=1), samples.distinct("size")
    rows = [
        [label, *(significant(own.where(size=size).mean("latency_us").value) for size in sizes)]
        for name, label in series.items()
        if (own := alone.where(series=name))
    ]
    caption = "Mean latency in microseconds, with one request in flight"
    return Table(caption, ["Payload (bytes)", *map(str, sizes)], rows)
