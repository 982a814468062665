"""Prometheus's remote-write protocol, version 1.0, of which a sender needs very little."""

import http.client
import struct
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlsplit

from offpath import __version__

TIMEOUT_S = 2.0
_HEADERS = {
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


class RefusedError(Exception):
    """Sending the same again would not help."""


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


def send(url: str, points: Iterable[Point]) -> None:
    """After an `OSError`, try again later."""
    try:
        place = urlsplit(url if "://" in url else f"http://{url}")
        is_secure = place.scheme == "https"
        connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        with closing(connect(place.netloc, timeout=TIMEOUT_S)) as connection:
            body = _snappy(b"".join(map(_series, points)))
            connection.request("POST", f"{place.path.rstrip('/')}/api/v1/write", body, _HEADERS)
            response = connection.getresponse()
            answer = f"{response.status} {response.read(200).decode(errors='replace').strip()}"
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(f"no HTTP server answers: {error}") from error
    if response.status >= 500 or response.status == http.HTTPStatus.TOO_MANY_REQUESTS:
        raise OSError(answer)
    if response.status >= 300:
        raise RefusedError(answer)
