"""Talks to a server on several connections at once, and prints a summary of its answers as JSON.

Takes the protocol, the port, the connections of each thread and the name of a file that HTTP
servers have. The requests are the same on every run.
"""

import hashlib
import http.client
import json
import random
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

THREADS = 4
#: Of the values on each connection. memcached and nginx take at most 1 MiB.
SIZES = [1, 100, 1500, 4096, 30_000, 65_537, 300_000, 900_000]
#: What was sent, what came back, and what should have.
Exchange = tuple[bytes, bytes, bytes]


def over_http(port: int, _key: bytes, values: Sequence[bytes], file: str) -> Iterator[Exchange]:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        for value in values:
            server.request("POST", "/reverse", value)
            yield value, server.getresponse().read(), value[::-1]
        server.request("GET", f"/{file}")
        yield b"", server.getresponse().read(), Path(file).read_bytes()


def _converse(port: int, turns: Sequence[tuple[bytes, bytes]]) -> Iterator[Exchange]:
    with socket.create_connection(("127.0.0.1", port), 30) as server, server.makefile("rb") as said:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for request, expected in turns:
            server.sendall(request)
            yield request, said.read(len(expected)), expected


def to_redis(port: int, key: bytes, values: Sequence[bytes], _file: str) -> Iterator[Exchange]:
    def bulk(*words: bytes) -> bytes:
        return b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)

    turns = []
    for value in values:
        turns.append((b"*3\r\n" + bulk(b"SET", key, value), b"+OK\r\n"))
        turns.append((b"*2\r\n" + bulk(b"GET", key), bulk(value)))
    return _converse(port, turns)


def to_memcached(port: int, key: bytes, values: Sequence[bytes], _file: str) -> Iterator[Exchange]:
    turns = []
    for value in values:
        item = b"%d\r\n%b\r\n" % (len(value), value)
        turns.append((b"set %b 0 0 %b" % (key, item), b"STORED\r\n"))
        turns.append((b"get %b\r\n" % key, b"VALUE %b 0 %bEND\r\n" % (key, item)))
    return _converse(port, turns)


PROTOCOLS: dict[str, Callable[[int, bytes, Sequence[bytes], str], Iterator[Exchange]]] = {
    "http": over_http,
    "redis": to_redis,
    "memcached": to_memcached,
}


def main(protocol: str, port: str, connections: str, file: str) -> None:
    def visit(thread: int) -> list[Exchange]:
        chance, exchanges = random.Random(thread), list[Exchange]()
        for _ in range(int(connections)):
            values = [chance.randbytes(size) for size in chance.sample(SIZES, len(SIZES))]
            exchanges += PROTOCOLS[protocol](int(port), b"key%d" % thread, values, file)
        return exchanges

    began = time.monotonic()
    with ThreadPoolExecutor(THREADS) as pool:
        exchanges = [it for own in pool.map(visit, range(THREADS)) for it in own]
    summary = {
        "seconds": time.monotonic() - began,
        "payload": sum(len(sent) + len(answer) for sent, answer, _ in exchanges),
        "wrong": sum(answer != expected for _, answer, expected in exchanges),
        "answers": len(exchanges),
        "digest": hashlib.sha256(b"".join(answer for _, answer, _ in exchanges)).hexdigest(),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
