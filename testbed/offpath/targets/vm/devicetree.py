"""Tells an arm64 guest where its windows are, by adding nodes to QEMU's flattened device tree."""

import struct
from collections.abc import Iterable

BEGIN_NODE, END_NODE, PROPERTY = 1, 2, 3
HEADER = struct.Struct(">10I")


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def with_pmem_regions(tree: bytes, regions: Iterable[tuple[int, int]]) -> bytes:
    """`tree` with a `pmem-region` under its root for each address and size."""
    magic, _, nodes_at, names_at, *unchanged, names_size, nodes_size = HEADER.unpack_from(tree)
    names = tree[names_at : names_at + names_size]
    added = b""
    for address, size in regions:
        added += struct.pack(">I", BEGIN_NODE) + _padded(f"pmem@{address:x}\0".encode())
        properties = {b"compatible": b"pmem-region\0", b"reg": struct.pack(">QQ", address, size)}
        for name, value in properties.items():
            added += struct.pack(">III", PROPERTY, len(value), len(names)) + _padded(value)
            names += name + b"\0"
        added += struct.pack(">I", END_NODE)
    # The last two words end the root and the tree.
    nodes = tree[nodes_at : nodes_at + nodes_size]
    nodes = nodes[:-8] + added + nodes[-8:]
    names_at = nodes_at + len(nodes)
    sizes = (len(names), len(nodes))
    header = HEADER.pack(magic, names_at + len(names), nodes_at, names_at, *unchanged, *sizes)
    return header + tree[HEADER.size : nodes_at] + nodes + names
