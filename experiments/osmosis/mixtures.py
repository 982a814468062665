"""Figures 12 and 13: four tenants at once, of which two send small packets and two large."""

import math
from statistics import fmean
from typing import Any

from . import model

SMALL, LARGE = [64, 128], [3072, 4096]
#: The headers and two 64-bit values.
READ_REQUEST = 44

#: For each tenant its kernel, and the range of the data in a packet.
MIXES = {
    "compute": {
        "reduce-victim": ("reduce", [64, 64]),
        "reduce-congestor": ("reduce", [4096, 4096]),
        "histogram-victim": ("histogram", SMALL),
        "histogram-congestor": ("histogram", LARGE),
    },
    "io": {
        "read-victim": ("io-read", SMALL),
        "read-congestor": ("io-read", LARGE),
        "write-victim": ("io-write", SMALL),
        "write-congestor": ("io-write", LARGE),
    },
}

METHOD = f"""\
{model.METHOD}

Victims' packets or reads are of 64 to 128 bytes and congestors' of 3 to 4 KiB; Reduce's are of \
exactly 64 and 4,096. The paper gives neither the flows' lengths nor their rates."""


def _tenant(name: str, kernel: str, sizes: list[int], **traffic: float) -> dict[str, Any]:
    shape = {"size": READ_REQUEST, "read_size": sizes} if kernel == "io-read" else {"size": sizes}
    return {"name": name, "kernel": kernel, "traffic": {**shape, **traffic}}


def with_equal_data(mix: str, flow_bytes: int) -> list[dict[str, Any]]:
    """Each has an equal share of the ingress link."""
    gbps = model.LINK_GBPS / len(MIXES[mix])
    return [
        _tenant(name, kernel, sizes, packets=math.ceil(flow_bytes / fmean(sizes)), gbps=gbps)
        for name, (kernel, sizes) in MIXES[mix].items()
    ]


def with_equal_packets(mix: str, packets: int) -> list[dict[str, Any]]:
    """They fill the ingress link in random order."""
    return [_tenant(name, *workload, packets=packets) for name, workload in MIXES[mix].items()]


def label(tenant: str) -> str:
    return tenant.replace("-", " ").capitalize()
