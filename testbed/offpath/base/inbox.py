"""Takes runs' samples from the users that may write them, and hands them to Prometheus's scrapes.

Prometheus's own receiver would take samples from every user of the machine. A control node runs
this file as a script, so it may use only the standard library.
"""

import argparse
import os
import pwd
import socket
import sys
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

LOOPBACK, PORT, PATH = "127.0.0.1", 9091, "/samples"
#: A web page cannot send this to another origin unasked.
HEADER = "Offpath-Samples"
_SCRAPE_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"
#: In one scrape, and waiting for one.
SCRAPE_BYTES, MOST_BYTES = 8 << 20, 64 << 20


def scrape_job(port: int = PORT) -> dict[str, Any]:
    """For Prometheus's configuration. The samples keep their own labels, and get no others."""
    own = {"job": "offpath-inbox", "instance": f"{LOOPBACK}:{port}"}
    return {
        "job_name": own["job"],
        "scrape_interval": "1s",
        "metrics_path": PATH,
        "honor_labels": True,
        "static_configs": [{"targets": [own["instance"]]}],
        "metric_relabel_configs": [
            {"source_labels": [name], "regex": value, "target_label": name, "replacement": ""}
            for name, value in own.items()
        ],
    }


def owner(connection: socket.socket) -> int | None:
    """The user whose socket is at the other end."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{port:04X}"
        for ip, port in (connection.getpeername(), connection.getsockname())
    ]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    # One that has been closed has no inode, and shows as root's.
    return next((int(row[7]) for row in rows if row[1:3] == ends and row[9] != "0"), None)


class Inbox(ThreadingHTTPServer):
    def __init__(self, port: int, users: Collection[int] = ()) -> None:
        """Root, `users` and its own user may write. Prometheus must run as one of them."""
        super().__init__((LOOPBACK, port), _Handler)
        self.url = f"http://{LOOPBACK}:{self.server_port}{PATH}"
        self.users = {0, os.geteuid(), *users}
        self._lock = threading.Lock()
        self._waiting: deque[bytes] = deque()
        #: Bytes that Prometheus is not yet known to have.
        self.backlog = 0

    def put(self, lines: bytes) -> None:
        with self._lock:
            self._waiting.append(lines)
            self.backlog += len(lines)

    def take(self, delivered: bytes) -> bytes:
        with self._lock:
            self.backlog -= len(delivered)
            taken = bytearray()
            while self._waiting and len(taken) < SCRAPE_BYTES:
                taken += self._waiting.popleft()
            return bytes(taken)

    def put_back(self, lines: bytes) -> None:
        with self._lock:
            self._waiting.appendleft(lines)


class _Handler(BaseHTTPRequestHandler):
    server: Inbox
    protocol_version = "HTTP/1.1"
    timeout = 60

    def handle(self) -> None:
        """Prometheus asks again on a connection only if it has read the last answer in time."""
        self._user, self._unconfirmed = owner(self.connection), b""
        with suppress(OSError):
            super().handle()
        if self._unconfirmed:
            self.server.put_back(self._unconfirmed)

    def _is_allowed(self, header: str) -> bool:
        host = self.headers.get("Host", "").rpartition(":")[0]
        is_meant = self.path == PATH and header in self.headers and host in {LOOPBACK, "localhost"}
        if not (is_allowed := is_meant and self._user in self.server.users):
            self._answer(HTTPStatus.FORBIDDEN, b"this user may not write to this dashboard")
        return is_allowed

    def _answer(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        self.close_connection |= status != HTTPStatus.OK

    def do_GET(self) -> None:
        if self._is_allowed(_SCRAPE_HEADER):
            self._unconfirmed = self.server.take(delivered=self._unconfirmed)
            self._answer(HTTPStatus.OK, self._unconfirmed)

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        lines = self.rfile.read(min(length, MOST_BYTES))
        if self._is_allowed(HEADER):
            is_taken = len(lines) == length and self.server.backlog < MOST_BYTES
            if is_taken:
                self.server.put(lines)
            self._answer(HTTPStatus.OK if is_taken else HTTPStatus.TOO_MANY_REQUESTS)

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("users", nargs="*", help="who may write, besides root")
    Inbox(PORT, [pwd.getpwnam(it).pw_uid for it in parser.parse_args().users]).serve_forever()
