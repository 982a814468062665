"""The same for an ASGI server. With NEXT set it asks that address, over connections that it keeps.

Its client reads only what this very app writes, so it is lighter than any library's.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

HELLO, NEXT = b"Hello, world!", os.environ.get("NEXT")
HEADERS = [(b"content-type", b"text/plain"), (b"content-length", b"%d" % len(HELLO))]
_idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []


async def _ask(address: str) -> bytes:
    while _idle and _idle[-1][0].at_eof():
        _idle.pop()[1].close()
    host, _, port = address.rpartition(":")
    reader, writer = _idle.pop() if _idle else await asyncio.open_connection(host, int(port))
    writer.write(b"GET / HTTP/1.1\r\nHost: next\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    body = await reader.readexactly(len(HELLO))
    _idle.append((reader, writer))
    return body


async def app(_scope: Any, _receive: Any, send: Callable[[Any], Awaitable[None]]) -> None:
    body = await _ask(NEXT) if NEXT else HELLO
    await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
    await send({"type": "http.response.body", "body": body})
