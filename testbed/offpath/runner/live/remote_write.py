"""Prometheus's remote-write protocol, version 1.0, of which a sender needs very little."""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from offpath import __version__

PATH = "/api/v1/write"
HEADERS = {
    "Content-Encoding": "snappy",
    "Content-Type": "application/x-protobuf",
    "User-Agent": f"offpath/{__version__}",
    "X-Prometheus-Remote-Write-Version": "0.1.0",
}
#: The longest Snappy literal whose length takes two bytes.
_LITERAL = 1 << 16

#: Sorted by name, with the metric's as `__name__`.
Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Point:
    labels: Labels
    value: float
    milliseconds: int


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])


def _nested(field: int, content: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(content)) + content


def _series(point: Point) -> bytes:
    texts = [[text.encode(errors="replace") for text in label] for label in point.labels]
    labels = b"".join(_nested(1, _nested(1, name) + _nested(2, value)) for name, value in texts)
    # Field 1 is a double, and field 2 a varint.
    sample = struct.pack("<BdB", 1 << 3 | 1, point.value, 2 << 3) + _varint(point.milliseconds)
    return _nested(1, labels + _nested(2, sample))


def _snappy(data: bytes) -> bytes:
    """A block of literals alone. It is valid, and there is no bandwidth to save."""
    parts = (data[at : at + _LITERAL] for at in range(0, len(data), _LITERAL))
    literals = (struct.pack("<BH", 61 << 2, len(part) - 1) + part for part in parts)
    return _varint(len(data)) + b"".join(literals)


def encode(points: Iterable[Point]) -> bytes:
    return _snappy(b"".join(map(_series, points)))
