"""One function of a MapReduce that counts words. It is run and called like `assistant.js`."""

import http.client
import json
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any

STEPS: dict[str, Callable[[Any], Any]] = {
    "split": lambda text: text.lower().split("."),
    "map": lambda parts: [Counter(part.split()) for part in parts],
    "reduce": lambda counts: sum(map(Counter, counts), Counter()).most_common(1),
}
directory: dict[str, Any] = {}


@cache
def dial(transport: str, name: str) -> Callable[[bytes], bytes]:
    """A chain has one message in flight, so one connection serves all threads."""
    peer = directory[name]
    if transport == "http":
        server = http.client.HTTPConnection(peer["host"], peer["http"])

        def post(body: bytes) -> bytes:
            server.request("POST", "/", body)
            return server.getresponse().read()

        return post
    if transport == "tcp":
        line = socket.create_connection((peer["host"], peer["tcp"]))
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    else:
        line = socket.socket(socket.AF_UNIX)
        line.connect(peer["relay"])
    answers = line.makefile("rb")

    def ask(body: bytes) -> bytes:
        line.sendall(body + b"\n")
        return answers.readline()

    return ask


def handle(message: dict[str, Any]) -> Any:
    (step, _), *steps = message["steps"]
    result = STEPS[step](message["data"])
    if not steps:
        return result
    call = dial(message["transport"], steps[0][1])
    return json.loads(call(json.dumps(message | {"steps": steps, "data": result}).encode()))


def timed(order: dict[str, Any]) -> dict[str, Any]:
    began, count, elapsed, result = time.perf_counter(), 0, 0.0, None
    while elapsed < order["seconds"] or count < order["least"]:
        result = handle(order["message"])
        count, elapsed = count + 1, time.perf_counter() - began
    return {"latency_us": 1e6 * elapsed / count, "count": count, "result": result}


class UnixLines(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        for line in self.rfile:
            self.wfile.write(json.dumps(handle(json.loads(line))).encode() + b"\n")


class TcpLines(UnixLines):
    disable_nagle_algorithm = True


class Http(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    #: Buffered, so that a response takes one write.
    wbufsize = -1

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(timed(request) if self.path == "/time" else handle(request)).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main(file: str, name: str) -> None:
    directory.update(json.loads(Path(file).read_text()))
    own = directory[name]
    for server in (
        socketserver.ThreadingUnixStreamServer(own["socket"], UnixLines),
        socketserver.ThreadingTCPServer((own["host"], own["tcp"]), TcpLines),
        socketserver.ThreadingTCPServer((own["host"], own["http"]), Http),
    ):
        threading.Thread(target=server.serve_forever, args=[None]).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
