"""The paper's bare-metal back end: a Python service that runs each lambda on a thread.

Usage: service.py HOST:PORT MEMCACHED_HOST:PORT

A connection keeps its thread and its link to memcached, so that no request pays for either.
"""

import socket
import sys
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from io import BufferedRWPair
from socketserver import ThreadingTCPServer

Answer = tuple[HTTPStatus, bytes]


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    return host, int(port)


def web(tag: str, page: bytes) -> Answer:
    if page not in {b"", b"0", b"1", b"2"}:
        return HTTPStatus.NOT_FOUND, b"no such page\n"
    return HTTPStatus.OK, b"Hello from page %s of lambda %s.\n" % (page or b"0", tag.encode())


def kv_get(memcached: BufferedRWPair, key: bytes) -> Answer:
    memcached.write(b"get %s\r\n" % key)
    memcached.flush()
    head = memcached.readline()
    if not head.startswith(b"VALUE "):
        return HTTPStatus.NOT_FOUND, b"no such key\n"
    length = int(head.split()[3])
    return HTTPStatus.OK, memcached.read(length + len(b"\r\nEND\r\n"))[:length]


def kv_set(memcached: BufferedRWPair, pair: bytes) -> Answer:
    key, _, value = pair.partition(b" ")
    memcached.write(b"set %s 0 0 %d\r\n%s\r\n" % (key, len(value), value))
    memcached.flush()
    if (said := memcached.readline()) != b"STORED\r\n":
        return HTTPStatus.BAD_GATEWAY, said
    return HTTPStatus.OK, b"stored\n"


def grey(image: bytes) -> Answer:
    # Not at the top, as every listing of the experiments imports this file.
    import numpy

    if len(image) % 4:
        return HTTPStatus.BAD_REQUEST, b"a pixel has four bytes\n"
    pixels = numpy.frombuffer(image, numpy.uint8)
    red, green, blue = (pixels[channel::4].astype(numpy.uint16) for channel in range(3))
    shades = (77 * red + 150 * green + 29 * blue + 128) >> 8
    return HTTPStatus.OK, shades.astype(numpy.uint8).tobytes()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    @cached_property
    def memcached(self) -> BufferedRWPair:
        link = socket.create_connection(_address(sys.argv[2]))
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link.makefile("rwb")

    def answer(self, payload: bytes) -> Answer:
        match self.path.split("/")[1:]:
            case ["web", tag]:
                return web(tag, payload)
            case ["kv_get"]:
                return kv_get(self.memcached, payload)
            case ["kv_set"]:
                return kv_set(self.memcached, payload)
            case ["grey"]:
                return grey(payload)
        return HTTPStatus.NOT_FOUND, b"no such lambda\n"

    def do_POST(self) -> None:
        status, body = self.answer(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        head = f"HTTP/1.1 {status:d} {status.phrase}\r\nContent-Length: {len(body)}\r\n\r\n"
        self.wfile.write(head.encode() + body)


class Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024


if __name__ == "__main__":
    Server(_address(sys.argv[1]), Handler).serve_forever()
