"""Memory that a host and its DPU both see, each as a devdax device. It stands in for PCIe."""

import os
import struct
from uuid import UUID

MIB = 1 << 20
#: The kernel's information block lies in the first huge page, and the device begins after it.
RESERVED = 2 * MIB
#: Linux adds device memory in sections of this size.
SECTION = 128 * MIB
PAGE = 4096
#: A pool's first line, and one for the lease of each instance.
HEADER = 129 * 64


def size_for(buffers: int, buffer_size: int) -> int:
    """The room that a pool takes: its buffers, their states and the free list."""
    return buffers * (buffer_size + 128) + buffers * 8 + HEADER + PAGE


def uuid(index: int) -> UUID:
    return UUID(int=1 << 127 | index)


def _information_block(index: int, size: int) -> bytes:
    """Linux's `nd_pfn_sb`, as `ndctl create-namespace --mode devdax --map mem` would write it.

    With it in place, neither guest formats the memory while the other is using it.
    """
    version, map_in_ram, pages = (1, 4), 1, (size - RESERVED) // PAGE
    fields = (*version, RESERVED, pages, map_in_ram, RESERVED, PAGE)
    block = struct.pack(
        "<16s16s20xHHQQI8xII", b"NVDIMM_DAX_INFO", uuid(index).bytes, *fields
    ).ljust(PAGE, b"\0")
    # Fletcher-64, over the block with a checksum of zero.
    low = high = 0
    for (word,) in struct.iter_unpack("<I", block):
        low = (low + word) % 2**32
        high = (high + low) % 2**32
    return block[:-8] + struct.pack("<II", low, high)


class Window:
    """A memfd, so that it takes memory only as it is used and never outlives its guests."""

    def __init__(self, index: int, room: int) -> None:
        #: Its name in both guests.
        self.device = f"/dev/windows/{index}"
        self.size = -(-(room + RESERVED) // SECTION) * SECTION
        self.room = self.size - RESERVED
        #: Whose pool it holds.
        self.tenant: str | None = None
        self.fd = os.memfd_create(f"offpath-window-{index}")
        os.ftruncate(self.fd, self.size)
        os.pwrite(self.fd, _information_block(index, self.size), PAGE)

    def close(self) -> None:
        os.close(self.fd)
