"""Sends points to a dashboard's inbox, or by remote write to any other Prometheus."""

import http.client
from collections.abc import Iterable
from contextlib import closing
from urllib.parse import urlsplit

from offpath.base import exposition
from offpath.runner.live import remote_write
from offpath.runner.live.remote_write import Point

TIMEOUT_S = 2.0
INBOX_PATH, INBOX_HEADERS = "/samples", {"Offpath-Samples": "1"}


class RefusedError(Exception):
    """Sending the same again would not help."""


def _line(point: Point) -> str:
    labels = dict(point.labels)
    return exposition.line(labels.pop("__name__"), labels, point.value, point.milliseconds)


def send(url: str, points: Iterable[Point]) -> None:
    """After an `OSError`, try again later."""
    try:
        place = urlsplit(url if "://" in url else f"http://{url}")
        if (path := place.path.rstrip("/")) == INBOX_PATH:
            body, headers = "".join(map(_line, points)).encode(errors="replace"), INBOX_HEADERS
        else:
            path += remote_write.PATH
            body, headers = remote_write.encode(points), remote_write.HEADERS
        is_secure = place.scheme == "https"
        connect = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        with closing(connect(place.netloc, timeout=TIMEOUT_S)) as connection:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            answer = f"{response.status} {response.read(200).decode(errors='replace').strip()}"
    except (http.client.HTTPException, ValueError) as error:
        raise OSError(f"no HTTP server answers: {error}") from error
    if response.status >= 500 or response.status == http.HTTPStatus.TOO_MANY_REQUESTS:
        raise OSError(answer)
    if response.status >= 300:
        raise RefusedError(answer)
