"""Figures 12 and 13: four tenants at once, of which two send small packets and two large."""

import statistics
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
exactly 64 and 4,096. The paper gives neither the flows' lengths nor their rates. Here all four \
start together, have a quarter of the ingress link, and have the same amount of data to process."""


def tenants(mix: str, flow_bytes: int) -> list[dict[str, Any]]:
    def traffic(kernel: str, sizes: list[int]) -> dict[str, Any]:
        shape = (
            {"size": READ_REQUEST, "read_size": sizes} if kernel == "io-read" else {"size": sizes}
        )
        packets = max(1, round(flow_bytes / statistics.fmean(sizes)))
        return {**shape, "packets": packets, "gbps": model.LINK_GBPS / len(MIXES[mix])}

    return [
        {"name": name, "kernel": kernel, "traffic": traffic(kernel, sizes)}
        for name, (kernel, sizes) in MIXES[mix].items()
    ]


def label(tenant: str) -> str:
    return tenant.replace("-", " ").capitalize()
