"""Functions in the manner of FunctionBench's, as an HTTP service on the port given.

Its second argument is a folder for temporary files.

GET /NAME runs one. GET /busy gives the requests so far and the seconds spent on them, each from
its first line having been read until its answer is ready to be sent.
"""

import html
import json
import socketserver
import sys
import tempfile
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler

WORD = 0xFFFFFFFF


def cipher() -> str:
    """XTEA in counter mode, in pure Python."""
    key, check = (1, 2, 3, 4), 0
    for counter in range(256):
        left, right, total = 0, counter, 0
        for _ in range(32):
            left = left + ((right << 4 ^ right >> 5) + right ^ total + key[total & 3]) & WORD
            total = total + 0x9E3779B9 & WORD
            right = right + ((left << 4 ^ left >> 5) + left ^ total + key[total >> 11 & 3]) & WORD
        check ^= left ^ right
    return f"{check:08x}"


def template() -> str:
    def row(number: int) -> str:
        cells = (f"<td>{html.escape(f'<{number}&{column}>')}</td>" for column in range(20))
        return f"<tr>{''.join(cells)}</tr>"

    return str(len(f"<table>{''.join(map(row, range(400)))}</table>"))


def copy() -> str:
    """As dd does."""
    with tempfile.TemporaryFile(buffering=0, dir=sys.argv[2]) as file:
        block = bytes(4096)
        return str(sum(file.write(block) for _ in range(2048)))


FUNCTIONS: dict[str, Callable[[], str]] = {
    "/cipher": cipher,
    "/template": template,
    "/copy": copy,
    "/hello": lambda: "hello",
}
busy = {"requests": 0, "seconds": 0.0}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    #: Buffered, so that a response takes one write.
    wbufsize = -1

    def parse_request(self) -> bool:
        self._began = time.perf_counter()
        return super().parse_request()

    def do_GET(self) -> None:
        body = (json.dumps(busy) if self.path == "/busy" else FUNCTIONS[self.path]()).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
        if self.path != "/busy":
            busy["requests"] += 1
            busy["seconds"] += time.perf_counter() - self._began


if __name__ == "__main__":
    socketserver.ThreadingTCPServer.request_queue_size = 128
    socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
