"""Runs an ASGI 3 application: its lifespan's start, and HTTP."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from offpath.function.runtime import Function
from offpath.function.streams import Exchange

Message = dict[str, Any]
Runner = Callable[[Exchange, Function], Awaitable[None]]

_VERSIONS = {"version": "3.0", "spec_version": "2.3"}


async def _begin_lifespan(application: Any, state: dict[str, Any]) -> None:
    """It ends at SIGTERM. An application may know nothing of it, and raise at once."""
    inbox, said = asyncio.Queue[Message](), asyncio.Queue[Message]()
    inbox.put_nowait({"type": "lifespan.startup"})

    async def live() -> None:
        with suppress(Exception):
            await application(
                {"type": "lifespan", "asgi": _VERSIONS, "state": state}, inbox.get, said.put
            )
        said.put_nowait({"type": ""})

    def die(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    def stop() -> None:
        inbox.put_nowait({"type": "lifespan.shutdown"})
        task.add_done_callback(die)

    task = asyncio.create_task(live())
    if (answer := await said.get())["type"] == "lifespan.startup.failed":
        raise OSError(f"the application has failed to start:\n{answer.get('message', '')}")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop)


class _Cycle:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._has_read = exchange, False
        self._head: tuple[int, bytes] | None = None

    async def receive(self) -> Message:
        exchange = self._exchange
        with suppress(ConnectionResetError):
            if exchange.has_more_body or not self._has_read:
                self._has_read, body = True, exchange.http.body or await exchange.read()
                return {"type": "http.request", "body": body, "more_body": exchange.has_more_body}
            await exchange.ended()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        exchange = self._exchange
        if message["type"] == "http.response.start":
            lines = [b"%b: %b" % tuple(pair) for pair in message.get("headers", ())]
            if any(b"\r" in it or b"\n" in it for it in lines):
                raise ValueError("a header has a line break")
            self._head = message["status"], b"".join(it + b"\r\n" for it in lines)
            return
        body, is_last = bytes(message.get("body", b"")), not message.get("more_body")
        head, self._head = self._head, None
        # As with other servers, what is sent to a client that has gone is dropped.
        with suppress(ConnectionResetError):
            if head and is_last:
                await exchange.respond(*head, body)
            else:
                if head:
                    await exchange.begin(*head)
                await exchange.write(body, is_last)
            if is_last:
                exchange.linger()
            return
        await asyncio.sleep(0)


async def start(application: Any) -> Runner:
    state: dict[str, Any] = {}
    await _begin_lifespan(application, state)

    async def run(exchange: Exchange, function: Function) -> None:
        http, headers, cycle = exchange.http, exchange.headers(), _Cycle(exchange)
        client = dict(headers).get("x-forwarded-for")
        scope = {
            "type": "http",
            "asgi": _VERSIONS,
            "http_version": "1.1",
            "method": http.method,
            "scheme": "http",
            "path": unquote(http.path),
            "raw_path": http.path.encode(),
            "query_string": http.query.encode(),
            "root_path": "",
            "headers": [(name.encode("latin-1"), it.encode("latin-1")) for name, it in headers],
            "client": (client, 0) if client else None,
            "server": None,
            "state": dict(state),
            "offpath.function": function,
        }
        await application(scope, cycle.receive, cycle.send)

    return run
