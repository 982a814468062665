"""The format: images in a row, each a 24-byte header and data padded to 8 bytes.

The CRC covers only the data. The card's firmware reads the stream once and cannot go back, so each
header also says which kinds of image are still to come.
"""

import io
import os
import stat
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO

from offpath.base.errors import OffpathError, UsageError

MAGIC = b"Bf\x02\x13"
MAX_IMAGE_BYTES = 2**32 - 1
# Magic, bit fields, id, length, CRC, and a bit for each id that follows.
_HEADER = struct.Struct("<4s3sBIIQ")
_MAJOR, _MINOR, _HEADER_WORDS = 1, 2, 3
_CHUNK_BYTES = 1 << 20

# In the order in which the firmware asks for them, under the names that mlx-mkbfb gives them.
IDS = {
    **{"psc-bl": 36, "psc-fw": 37, "bl2r-cert": 31, "bl2r": 30, "bl2r-auth-cert": 42},
    **{"bl2-cert": 6, "bl2": 1, "sys": 29, "bl2-auth-cert": 43},
    **{"ddr-cert": 38, "ddr_ini": 32, "snps_images": 33, "ddr5_snps_images": 40},
    **{"ddr_ate_imem": 34, "ddr_ate_dmem": 35},
    **{"bl30-key-cert": 8, "bl30-cert": 12, "bl30": 2, "psc-app": 39, "psc-certs": 53},
    **{"trusted-key-cert": 7, "bl31-key-cert": 9, "bl31-cert": 13, "bl31": 3},
    **{"bl32-key-cert": 10, "bl32-cert": 14, "bl32": 4},
    **{"bl33-key-cert": 11, "bl33-cert": 15, "bl33": 5},
    **{"capsule": 52, "boot-acpi": 55, "boot-dtb": 56, "boot-desc": 57, "boot-path": 58},
    **{"boot-args": 59, "boot-timeout": 60, "uefi-tests": 61, "nicfw": 41, "ramdisk": 54},
    **{"dpu-gi": 49, "cfg-gi": 48, "info": 50, "image": 62, "initramfs": 63, "upgrade-image": 51},
}
_NAMES = {number: name for name, number in IDS.items()}


@dataclass(frozen=True)
class Span:
    """Bytes that stay in their file until they are needed."""

    file: BinaryIO
    offset: int
    size: int

    @classmethod
    def of(cls, source: BinaryIO | bytes) -> "Span":
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        return cls(file, 0, file.seek(0, os.SEEK_END))

    def head(self, size: int) -> bytes:
        self.file.seek(self.offset)
        return self.file.read(min(size, self.size))

    def chunks(self) -> Iterator[bytes]:
        for start in range(0, self.size, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, self.size - start)
            self.file.seek(self.offset + start)
            if len(chunk := self.file.read(wanted)) < wanted:
                raise OffpathError(f"{self.file.name} shrank while it was read; try again")
            yield chunk


@dataclass(frozen=True)
class Image:
    id: int
    # 0, 1 and 2 are BlueField-1, -2 and -3. A card takes the highest that is not above its own.
    version: int
    parts: Sequence[Span]

    @property
    def name(self) -> str:
        return _NAMES.get(self.id, f"id-{self.id}")

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def chunks(self) -> Iterator[bytes]:
        for part in self.parts:
            yield from part.chunks()


@contextmanager
def open_input(path: Path) -> Iterator[BinaryIO]:
    try:
        # Asked first, because opening a pipe would wait for its writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise UsageError(f"{path} is not a regular file")
        file = path.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield file


def read(file: BinaryIO) -> list[Image]:
    """The images of a stream, once every header and CRC has been checked."""

    def damaged(how: str, detail: str) -> UsageError:
        return UsageError(f"{file.name} is {how}: {detail}; copy or build it again")

    whole = Span.of(file)
    if whole.head(len(MAGIC)) != MAGIC:
        raise UsageError(f"{file.name} is not a BFB: it lacks the magic number")
    images: list[Image] = []
    promises: list[tuple[int, int]] = []
    offset = 0
    while offset < whole.size:
        file.seek(offset)
        if len(header := file.read(_HEADER.size)) < _HEADER.size:
            raise damaged("truncated", f"it ends inside the header at byte {offset}")
        magic, packed, number, size, crc, following = _HEADER.unpack(header)
        major, minor, reserved, next_version, version, words = _nibbles(packed)
        if (magic, major, reserved, words) != (MAGIC, _MAJOR, 0, _HEADER_WORDS) or minor > _MINOR:
            raise damaged("corrupt", f"byte {offset} starts no header of format 1.2 or older")
        offset += _HEADER.size
        image = Image(number, version, [Span(file, offset, size)])
        padded = Span(file, offset, size + len(_padding(size)))
        offset += padded.size
        if offset > whole.size:
            raise damaged("truncated", f"`{image.name}` lacks {offset - whole.size} bytes")
        if _crc(padded.chunks()) != crc:
            raise damaged("corrupt", f"`{image.name}` does not match its CRC")
        # This also bounds what a file can make us hold.
        if number >= 64 or any((it.id, it.version) == (number, version) for it in images):
            raise damaged("corrupt", f"`{image.name}` is repeated or has an impossible id")
        images.append(image)
        promises.append((following, next_version))

    # Only the headers' promises show a cut between two images.
    if promises[-1][0]:
        raise damaged("truncated", f"more images should follow `{images[-1].name}`")
    for image, promised, due in zip(images, promises, _promises(images), strict=True):
        if promised[0] != due[0] or due[1] not in (0, promised[1]):
            raise damaged("corrupt", f"the header of `{image.name}` is wrong about what follows")
    return images


def write(images: Iterable[Image], out: BinaryIO) -> None:
    """Writes a stream in the firmware's order. `out` must be able to seek."""
    order = list(_NAMES)
    images = list(images)
    for image in images:
        if image.id not in _NAMES:
            raise UsageError(
                f"an image has the id {image.id}, whose place in the stream is unknown; "
                "use an older base, or pack with the mlx-mkbfb that came with this one"
            )
        if image.size > MAX_IMAGE_BYTES:
            raise UsageError(f"`{image.name}` has {image.size} bytes; it must be under 4 GiB")
    images.sort(key=lambda image: (order.index(image.id), image.version))
    for image, (following, next_version) in zip(images, _promises(images), strict=True):
        start = out.tell()
        out.seek(start + _HEADER.size)
        crc = 0
        for chunks in (image.chunks(), [_padding(image.size)]):
            for chunk in chunks:
                out.write(chunk)
                crc = zlib.crc32(chunk, crc)
        end = out.tell()
        packed = bytes(
            [_MAJOR | _MINOR << 4, next_version << 4, image.version | _HEADER_WORDS << 4]
        )
        out.seek(start)
        out.write(_HEADER.pack(MAGIC, packed, image.id, image.size, crc, following))
        out.seek(end)


def _promises(images: Sequence[Image]) -> Iterator[tuple[int, int]]:
    """For each image, the ids that follow and the next version of its own id, or else 0."""
    for index, (image, after) in enumerate(zip_longest(images, images[1:])):
        following = sum({1 << later.id for later in images[index + 1 :]})
        yield following, after.version if after and after.id == image.id else 0


def _nibbles(packed: bytes) -> list[int]:
    return [byte >> shift & 0xF for byte in packed for shift in (0, 4)]


def _padding(size: int) -> bytes:
    return bytes(-size % 8)


def _crc(chunks: Iterable[bytes]) -> int:
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
    return crc
