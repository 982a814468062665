"""The workloads of the authors' scripts and traces, in our kernels and with our random draws."""

import random
from collections.abc import Callable

from offpath.lab.nic import Workload

from . import kernels

COMPUTE = {"aggregate": "Aggregate", "reduce": "Reduce", "histogram": "Histogram"}
IO = {"io-read": "IO read", "io-write": "IO write"}
TITLES = {**COMPUTE, **IO, "filter": "Filtering"}
KERNELS = {
    "aggregate": kernels.path("sum"),
    "reduce": "reduce",
    "histogram": "histogram",
    "io-read": kernels.path("read"),
    "io-write": kernels.path("write"),
    "filter": kernels.path("lookup"),
}
#: In the order of `transfers.c`.
TRANSFERS = {
    "send": "Egress send",
    "host-write": "Host write",
    "host-read": "Host read",
    "l2-read": "L2 read",
}
VICTIM, CONGESTOR = 0, 1
#: The victims come first.
MIXES = {
    "compute": {
        "reduce-victim": "reduce",
        "histogram-victim": "histogram",
        "reduce-congestor": "reduce",
        "histogram-congestor": "histogram",
    },
    "io": {
        "read-victim": "io-read",
        "write-victim": "io-write",
        "read-congestor": "io-read",
        "write-congestor": "io-write",
    },
}

CONTENTION_METHOD = """\
As in the authors' scripts, 32 packets of a congestor and then 32 of a victim come at line rate, \
each of 1,500 bytes. For each, the victim makes one transfer of 64 bytes, and the congestor four \
of the given size."""
MIX_METHOD = """\
As in the authors' traces, 500 packets come at line rate, each for a random one of four tenants. \
One victim's have 64 bytes and the other's 64 to 128. One congestor's have 4,096 and the other's \
3,072 to 4,096. With no management the PUs go by weighted round robin, two packets a turn. OSMOSIS \
has WLBVT, and fragments of 512 bytes: for sends in hardware, and for host DMA in the kernel."""


def alone(kernel: str, size: int, packets: int = 100) -> Workload:
    return Workload([{"kernel": KERNELS[kernel]}], [(0, size)] * packets)


def spinners(loops: int = 256, packets: int = 100) -> Workload:
    """They take turns, and the congestor's packets cost twice as much."""
    tenants = [
        {"name": name, "kernel": "spin", "argument": times * loops}
        for name, times in {"victim": 1, "congestor": 2}.items()
    ]
    return Workload(tenants, [(at % 2, 128) for at in range(packets)])


def transfers(kind: str, count: int, size: int) -> dict[str, str | int]:
    argument = list(TRANSFERS).index(kind) | count << 8 | size << 16
    return {"kernel": kernels.path("transfers"), "argument": argument}


def contention(kind: str, size: int, first: int = CONGESTOR) -> Workload:
    tenants = [transfers(kind, 1, 64), transfers(kind, 4, size)]
    return Workload(tenants, [(first, 1500)] * 32 + [(1 - first, 1500)] * 32)


def _log_normal(draw: random.Random, mu: float, sigma: float, least: int, most: int) -> int:
    while not least <= (size := 8 * round(draw.lognormvariate(mu, sigma) / 8)) <= most:
        pass
    return size


def mix(name: str, seed: int, packets: int = 500) -> Workload:
    draw = random.Random(seed)
    sizes: list[Callable[[], int]] = [
        lambda: 64,
        lambda: _log_normal(draw, 4, 0.3, 64, 128),
        lambda: 4096,
        lambda: _log_normal(draw, 9, 0.2, 3072, 4096),
    ]
    # The authors' weighted round robin gives the lowest priority two packets a turn.
    tenants = [
        {"name": it, "kernel": KERNELS[own], "priority": 2} for it, own in MIXES[name].items()
    ]
    order = [int(4 * draw.random()) for _ in range(packets)]
    return Workload(tenants, [(it, sizes[it]()) for it in order])


def label(tenant: str) -> str:
    return tenant.replace("-", " ").capitalize()
