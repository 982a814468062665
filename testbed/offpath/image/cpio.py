"""The archive format of an initramfs."""

import stat
from collections.abc import Iterable, Iterator

FOLDER = stat.S_IFDIR | 0o755
FILE = stat.S_IFREG | 0o644
PROGRAM = stat.S_IFREG | 0o755
LINK = stat.S_IFLNK | 0o777

#: A path, a mode and the content. A folder must come before what is in it.
Entry = tuple[str, int, bytes]


def newc(entries: Iterable[Entry]) -> Iterator[bytes]:
    for inode, (name, mode, data) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
        fields = [inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name.encode()) + 1, 0]
        header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
        for part in (header.encode(), data):
            yield from (part, bytes(-len(part) % 4))
