"""Figure 12: two-sided sends, against one-sided writes made safe by a copy or by a lock."""

from collections.abc import Iterator
from functools import partial

from offpath.lab import Experiment, Lab, afresh
from offpath.results import claims
from offpath.results.claims import Claim
from offpath.results.plots import Published
from offpath.results.samples import Sample, Samples
from offpath.targets import Unsupported

from . import LINK, PAPER, echo

#: By the manifest's `transfer`.
SERIES = {
    "send": "Two-sided",
    "write-copy": "Write + copy, best",
    "write-copy-cold": "Write + copy, worst",
    "write-lock": "Write + lock",
}
#: The paper's name for each, and how many times its latency and two-sided's throughput are.
PUBLISHED = {
    "write-copy": ("OWRC-Best", 1.3, 1.3),
    "write-copy-cold": ("OWRC-Worst", 1.5, 1.4),
    "write-lock": ("OWDL", 2.3, 2.1),
}
JUDGED_SIZE = 4096
#: The paper's microseconds.
LATENCIES = [
    Published("send", 64, 8.4),
    Published("send", JUDGED_SIZE, 11.6),
    Published("write-copy", JUDGED_SIZE, 15),
    Published("write-copy-cold", JUDGED_SIZE, 16.7),
    Published("write-lock", JUDGED_SIZE, 26.1),
]
DEVICE, STAND_IN = "two RNICs", "a fabric in software"

METHOD = f"""\
{echo.METHOD}

Write + copy lands a payload in memory that only the fabric uses, and the receiver copies it into \
the tenant's pool. Its worst case first flushes the landed bytes from the cache, where the paper \
flushes the TLB to the same end. Write + lock asks the receiver for a buffer's lock, writes into \
the pool, and unlocks. Each write is followed by its header as a doorbell, so that receivers may \
sleep; the paper's poll for the data. The paper's engines are themselves the client and server. \
Here functions are, which adds the same hops to every series and so draws the ratios towards 1."""


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    if lab.target.fabric == "tcp":
        raise Unsupported("one-sided writes need RDMA, and the inventory's fabric is `tcp`")
    echoes = {transfer: echo.deploy(lab, transfer, transfer=transfer) for transfer in SERIES}
    return echo.sweep(lab, echoes, echo.every_load(lab), lab.target.fidelity)


def judge(samples: Samples) -> Iterator[Claim]:
    most = max(samples.distinct("in_flight"))
    alone, loaded = samples.where(size=JUDGED_SIZE, in_flight=1), samples.where(in_flight=most)
    for series, (name, latency, _) in PUBLISHED.items():
        text = f"At 4 KiB, {SERIES[series].lower()} ({name}) takes longer than two-sided"
        claim = claims.ratio(text, latency, alone.ratio("latency_us", series, "send"))
        yield claims.only_on_hardware(samples, DEVICE, claim, STAND_IN)
    for series, (name, _, throughput) in PUBLISHED.items():
        text = f"Two-sided serves more than {SERIES[series].lower()} ({name}), by up to"
        note = f"Over the sizes, with {most} in flight; the paper does not say how many it has."
        lead = loaded.extreme_ratio(max, "rps", "send", series, over=["size"])
        claim = claims.ratio(text, throughput, lead, note)
        yield claims.only_on_hardware(samples, DEVICE, claim, STAND_IN)


EXPERIMENT = Experiment(
    id="nadino/fig12",
    title="Two-sided against one-sided RDMA",
    source=f"{PAPER}, §4.1.2.",
    link=LINK,
    caption="An echo over two-sided sends, and over one-sided writes with a copy or a lock.",
    revision=2,
    method=METHOD,
    targets=echo.TARGETS,
    needs=["offpath-load"],
    parameters={
        "sizes": [64, 256, 1024, JUDGED_SIZE],
        "in_flight": [1, 64],
        "seconds": 0.25,
        "repeats": 8,
        "emulated": {"in_flight": [1, 16], "seconds": 1.5, "repeats": 4},
    },
    quick={
        "seconds": 0.08,
        "repeats": 6,
        "emulated": {
            "sizes": [64, JUDGED_SIZE],
            "in_flight": [1, 16],
            "seconds": 0.6,
            "repeats": 3,
        },
    },
    axes=echo.AXES,
    measures=echo.MEASURES,
    measure=measure,
    judge=judge,
    plot=partial(echo.plot_by_size, series=SERIES, latencies=LATENCIES),
    tabulate=partial(echo.tabulate, series=SERIES),
)
