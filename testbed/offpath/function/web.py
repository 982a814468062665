"""Usage: python3 -m offpath.function.web asgi|wsgi MODULE:OBJECT

Serves a web application, which `offpath up` starts for a function that has `asgi` or `wsgi`.
"""

import asyncio
import importlib
import sys
import traceback
from functools import reduce
from typing import Any, NoReturn

from offpath.function import asgi, forks, wsgi
from offpath.function.errors import CallError, Status
from offpath.function.http import HttpRequest
from offpath.function.native import GATEWAY, Request
from offpath.function.runtime import Function
from offpath.function.streams import Exchange, Streams


class Call(Exchange):
    """Another function's call, as a POST to `/`. Its reply is the body of a successful response."""

    def __init__(self, streams: Streams, request: Request) -> None:
        super().__init__(
            streams,
            request,
            HttpRequest("POST", "/", "", "Host: localhost\r\n", bytes(request.payload)),
        )
        self._body, self._is_success = bytearray(), False

    async def begin(self, status: int, lines: bytes) -> None:
        self._is_success = status < 300

    async def write(self, data: bytes, is_last: bool) -> None:
        self._body += data
        if len(self._body) > self._streams.room + 8:
            raise CallError(Status.TOO_LARGE)
        if is_last:
            if self._is_success:
                await self._send(bytes(self._body))
            self.close()

    async def respond(self, status: int, lines: bytes, body: bytes) -> None:
        await self.begin(status, lines)
        await self.write(body, is_last=True)


def _load(name: str) -> Any:
    module, _, path = name.partition(":")
    found = reduce(getattr, path.removesuffix("()").split("."), importlib.import_module(module))
    return found() if path.endswith("()") else found  # type: ignore[operator]


async def _serve(interface: str, application: Any, function: Function | None) -> NoReturn:
    runner = await asgi.start(application) if interface == "asgi" else wsgi.start(application)
    attached = function or Function()

    async def handle(request: Request) -> None:
        assert attached._streams
        kind = Exchange if request._caller == GATEWAY else Call
        exchange = request._exchange or kind(attached._streams, request)
        try:
            await runner(exchange, attached)
        except Exception:
            if exchange.is_gone:
                return
            if exchange.has_begun or exchange.is_over:
                raise
            traceback.print_exc()
            await exchange.respond(500, b"Content-Type: text/plain\r\n", b"Internal Server Error")

    await attached.serve_async(handle, stream=True)


def main() -> str:
    """Returns why it has ended."""
    if len(sys.argv) != 3 or sys.argv[1] not in {"asgi", "wsgi"}:
        return __doc__.strip()
    interface, application = sys.argv[1], _load(sys.argv[2])
    try:
        # An event loop has sockets, which forked replicas could not share.
        function = Function() if forks.is_due() else None
        asyncio.run(_serve(interface, application, function))
    except (CallError, OSError) as error:
        return f"offpath: {error}"


if __name__ == "__main__":
    sys.exit(main())
