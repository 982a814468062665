"""Figure 6: what isolation by the engine costs, against functions that use the fabric directly."""

from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Lab, afresh, load
from offpath.results import claims
from offpath.results.claims import Finding
from offpath.results.samples import Sample, Samples

from . import LINK, PAPER, bluefield, echo

SERIES = {
    "engine": "Through the engines",
    "host": "Native, on the host",
    "dpu": "Native, on the DPU",
}
DEVICE = "two BlueFields"
#: The paper says “closely” and “minimal”, and gives no figure.
CLOSE = 0.25

METHOD = f"""\
{echo.METHOD}

A native client and server own their pools and one link of the same fabric, with one QP on verbs. \
They have no engine, descriptor channel, credit or scheduler, and each spins on a core of its own \
where there are two."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    size = max(lab.parameters["sizes"])
    echoes: dict[str, load.Echo] = {
        "engine": echo.deploy(lab, "engine"),
        "host": load.native(lab.target, "host", size, "host"),
    }
    if lab.target.has_dpu:
        echoes["dpu"] = load.native(lab.target, "dpu", size, "dpu")
    else:
        lab.missing["Native RDMA (DPU)"] = "this target has no DPU; the vm target measures it."
    return echo.sweep(lab, echoes, echo.every_load(lab), bluefield.fidelity(lab.target))


def judge(samples: Samples) -> Iterator[Finding]:
    alone = samples.where(in_flight=1)
    loaded = samples.where(in_flight=max(samples.distinct("in_flight")))
    note = (
        "Geometric mean over the sizes. On the soft fabric native is two processes and a copy, "
        "with no wire. The faster the fabric, the more the engines' four extra hops weigh."
    )
    latency = alone.ratio("latency_us", "engine", "host")
    claim = claims.ratio("Latency through the engines is close to native", 1, latency, note, CLOSE)
    yield claims.unless_emulated(samples, DEVICE, claim)

    text = "Native latency on the DPU is close to that on the host"
    if alone.where(series="dpu"):
        claim = claims.ratio(text, 1, alone.ratio("latency_us", "dpu", "host"), tolerance=CLOSE)
        yield claims.only_on_hardware(samples, DEVICE, claim, "a virtual DPU")
    else:
        yield claims.needs_hardware(text, "1×", DEVICE)

    yield claims.check(
        "Under load, throughput through the engines against native",
        loaded.ratio("rps", "engine", "host"),
        note="The other panel of the same claim.",
    )


EXPERIMENT = Experiment(
    id="nadino/fig6",
    title="The cost of isolation by the engine",
    source=f"{PAPER}, §3.2.1.",
    link=LINK,
    caption="An echo through two engines, and one between processes that use the fabric directly.",
    revision=2,
    method=METHOD,
    targets=echo.TARGETS,
    needs=["offpath-load"],
    parameters={
        "sizes": [64, 256, 1024, 4096, 16384],
        "in_flight": [1, 64],
        "seconds": 0.35,
        "repeats": 8,
        "emulated": {"sizes": [64, 1024, 4096], "in_flight": [1, 16], "seconds": 2, "repeats": 4},
    },
    quick={
        "seconds": 0.1,
        "repeats": 6,
        "emulated": {"sizes": [64, 4096], "in_flight": [1, 16], "seconds": 0.6, "repeats": 3},
    },
    axes=echo.AXES,
    measures=echo.MEASURES,
    measure=measure,
    judge=judge,
    plot=partial(echo.plot_by_size, series=SERIES, log_y=True),
    tabulate=partial(echo.tabulate, series=SERIES),
)
