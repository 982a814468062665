"""The archive format of an initramfs."""

import stat
from collections.abc import Iterable, Iterator

FOLDER = stat.S_IFDIR | 0o755
FILE = stat.S_IFREG | 0o644
PROGRAM = stat.S_IFREG | 0o755
LINK = stat.S_IFLNK | 0o777
TRAILER = "TRAILER!!!"

#: A path, a mode and the content. A folder must come before what is in it.
Entry = tuple[str, int, bytes]


def padding(size: int) -> bytes:
    return bytes(-size % 4)


def header(name: str, mode: int, size: int) -> bytes:
    """In the `newc` format, owned by root and dated 1970."""
    inode, owner, group, links, time, devices, checksum = 0, 0, 0, 1, 0, [0] * 4, 0
    path = f"{name}\0".encode()
    fields = [inode, mode, owner, group, links, time, size, *devices, len(path), checksum]
    whole = f"070701{''.join(f'{field:08x}' for field in fields)}".encode() + path
    return whole + padding(len(whole))


def newc(entries: Iterable[Entry]) -> Iterator[bytes]:
    for name, mode, data in [*entries, (TRAILER, 0, b"")]:
        yield from (header(name, mode, len(data)), data, padding(len(data)))
