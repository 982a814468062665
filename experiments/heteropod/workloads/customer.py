"""Talks to a server on several connections at once, and prints a summary of its answers as JSON.

Takes the protocol, the port, the visits that warm each connection up, those that count, and the
name of a file that HTTP servers have. The requests are the same on every run.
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
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

THREADS = 4
#: Of the values on each connection. memcached and nginx take at most 1 MiB.
SIZES = [1, 100, 1500, 4096, 30_000, 65_537, 300_000, 900_000]
#: What was sent, what came back, and what should have.
Exchange = tuple[bytes, bytes, bytes]
#: Sends the values of one visit on an open connection.
Visit = Callable[[Sequence[bytes]], Iterator[Exchange]]


@contextmanager
def over_http(port: int, _key: bytes, file: str) -> Iterator[Visit]:
    def visit(values: Sequence[bytes]) -> Iterator[Exchange]:
        for value in values:
            server.request("POST", "/reverse", value)
            yield value, server.getresponse().read(), value[::-1]
        server.request("GET", f"/{file}")
        yield b"", server.getresponse().read(), Path(file).read_bytes()

    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as server:
        yield visit


@contextmanager
def _converse(port: int, turns: Callable[[bytes], list[tuple[bytes, bytes]]]) -> Iterator[Visit]:
    """`turns` gives the requests for a value, each with the answer that it should get."""

    def visit(values: Sequence[bytes]) -> Iterator[Exchange]:
        for value in values:
            for request, expected in turns(value):
                server.sendall(request)
                yield request, said.read(len(expected)), expected

    with socket.create_connection(("127.0.0.1", port), 30) as server, server.makefile("rb") as said:
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield visit


def to_redis(port: int, key: bytes, _file: str) -> AbstractContextManager[Visit]:
    def bulk(*words: bytes) -> bytes:
        return b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)

    def turns(value: bytes) -> list[tuple[bytes, bytes]]:
        return [
            (b"*3\r\n" + bulk(b"SET", key, value), b"+OK\r\n"),
            (b"*2\r\n" + bulk(b"GET", key), bulk(value)),
        ]

    return _converse(port, turns)


def to_memcached(port: int, key: bytes, _file: str) -> AbstractContextManager[Visit]:
    def turns(value: bytes) -> list[tuple[bytes, bytes]]:
        item = b"%d\r\n%b\r\n" % (len(value), value)
        return [
            (b"set %b 0 0 %b" % (key, item), b"STORED\r\n"),
            (b"get %b\r\n" % key, b"VALUE %b 0 %bEND\r\n" % (key, item)),
        ]

    return _converse(port, turns)


PROTOCOLS: dict[str, Callable[[int, bytes, str], AbstractContextManager[Visit]]] = {
    "http": over_http,
    "redis": to_redis,
    "memcached": to_memcached,
}


def loopback_bytes() -> int:
    """All that has crossed this namespace's loopback device, with headers."""
    return int(Path("/proc/self/net/dev").read_text().partition(" lo:")[2].split()[0])


def main(protocol: str, port: str, warm_up: str, visits: str, file: str) -> None:
    def on_each(count: str) -> list[Exchange]:
        def on(visit: Visit, chance: random.Random) -> list[Exchange]:
            exchanges = list[Exchange]()
            for _ in range(int(count)):
                exchanges += visit(
                    [chance.randbytes(it) for it in chance.sample(SIZES, len(SIZES))]
                )
            return exchanges

        return [it for own in pool.map(on, connections, chances) for it in own]

    chances = [random.Random(it) for it in range(THREADS)]
    with ExitStack() as stack, ThreadPoolExecutor(THREADS) as pool:
        connections = [
            stack.enter_context(PROTOCOLS[protocol](int(port), b"key%d" % it, file))
            for it in range(THREADS)
        ]
        at_first, early = loopback_bytes(), on_each(warm_up)
        when_warm, began = loopback_bytes(), time.monotonic()
        counted = on_each(visits)
        seconds, at_last = time.monotonic() - began, loopback_bytes()
    exchanges = early + counted
    summary = {
        "seconds": seconds,
        "payload": sum(len(sent) + len(answer) for sent, answer, _ in counted),
        "loopback": at_last - when_warm,
        "opening": (when_warm - at_first) // THREADS,
        "wrong": sum(answer != expected for _, answer, expected in exchanges),
        "answers": len(exchanges),
        "digest": hashlib.sha256(b"".join(answer for _, answer, _ in exchanges)).hexdigest(),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
