"""Runs a handler for each request. One that has to wait goes on as a task of asyncio."""

import asyncio
import inspect
import io
import sys
import time
import traceback
from collections.abc import AsyncIterable, Awaitable, Callable
from contextvars import ContextVar, copy_context
from weakref import WeakSet

from offpath.function.errors import CallError, Status
from offpath.function.http import Bytes, Response
from offpath.function.native import GATEWAY, Buffer, Request, Terms
from offpath.function.streams import RETRY_S, Exchange, Streams

Payload = Buffer | Bytes
Answer = Payload | Response | None
Handler = Callable[[Request], Answer | Awaitable[Answer]]

_LONGEST_S = 3600
#: How long a handler may go on beyond its deadline, as the agent has it for one that blocks.
_GRACE_S = 2
#: Of one body that a handler is given whole, and of all that are arriving.
MOST_COLLECTED, _MOST_IN_ALL = 256 << 20, 1 << 30

#: Those of the request whose handler is running.
inherited: ContextVar[Terms | None] = ContextVar("offpath request", default=None)


def _raw(data: Buffer | Bytes) -> bytes:
    return data.encode() if isinstance(data, str) else bytes(data)


class Server:
    """A handler that waits for ever would keep its buffer, so it is cancelled."""

    def __init__(self, handler: Handler, streams: Streams, is_streaming: bool) -> None:
        self._handler, self._streams, self._is_streaming = handler, streams, is_streaming
        self.running: dict[Request, asyncio.Task[None]] = {}
        self._cancelled = WeakSet[asyncio.Task[None]]()
        self._is_watching, self._collected = False, 0
        self._loop, self._context = asyncio.get_running_loop(), copy_context()

    def start(self, request: Request) -> None:
        self._context.copy().run(self._start, request)

    def _start(self, request: Request) -> None:
        inherited.set(request._terms)
        try:
            answer = self._handler(request) if request._is_plain else self._handle_whole(request)
            if request._finish(answer):
                return
        except Exception as error:
            _fail(request, error)
            return
        self.running[request] = self._loop.create_task(self._go_on(request, answer))
        if not self._is_watching:
            self._watch()

    def _watch(self) -> None:
        now = time.monotonic()
        for request, task in list(self.running.items()):
            limit = request.deadline + (_GRACE_S if request.wants_reply else _LONGEST_S)
            if limit < now and task not in self._cancelled:
                if not (request._exchange and request._exchange.is_gone):
                    print(
                        "offpath: cancelling a handler that is beyond its deadline", file=sys.stderr
                    )
                self._cancelled.add(task)
                task.cancel()
        self._is_watching = bool(self.running)
        if self._is_watching:
            self._loop.call_later(_GRACE_S / 4, self._watch, context=self._context)

    async def _collect(self, request: Request, exchange: Exchange) -> bool:
        """Returns whether the handler is to run. Its deadline counts from the body's end."""
        allowed, body = request.time_left, io.BytesIO()
        length = int(exchange.http.headers.get("content-length", 0))
        try:
            while max(length, body.tell()) <= MOST_COLLECTED and self._collected <= _MOST_IN_ALL:
                if not (piece := await exchange.read()):
                    exchange.with_body(body.getvalue())
                    request.deadline = time.monotonic() + allowed
                    return True
                self._collected += body.write(piece)
        finally:
            self._collected -= body.tell()
        if max(length, body.tell()) > MOST_COLLECTED:
            cause = f"this function takes a body whole, and so at most {MOST_COLLECTED >> 20} MiB"
            await exchange.respond(413, b"", f"{cause}\n".encode())
        else:
            await exchange.respond(503, b"", b"too many long bodies are arriving at once\n")
        return False

    async def _respond(self, exchange: Exchange, response: Response) -> None:
        body, status, lines = response.body, response.status, response.header_lines()
        if isinstance(body, Buffer | Bytes):
            return await exchange.respond(status, lines, _raw(body))
        await exchange.begin(status, lines)
        if isinstance(body, AsyncIterable):
            async for piece in body:
                await exchange.write(_raw(piece), is_last=False)
        else:
            for piece in body:
                await exchange.write(_raw(piece), is_last=False)
        return await exchange.write(b"", is_last=True)

    async def _handle_whole(self, request: Request) -> Answer:
        """For a request that is late, or whose body comes in pieces."""
        if request.time_left == 0:
            raise CallError(Status.DEADLINE)
        exchange = Exchange(self._streams, request)
        if not self._is_streaming and not await self._collect(request, exchange):
            return None
        answer = self._handler(request)
        return await answer if inspect.isawaitable(answer) else answer

    async def _reply(self, request: Request, answer: Answer) -> None:
        """With what does not fit a buffer, or has to wait for one."""
        while request._is_open or request._exchange:
            if isinstance(answer, Response) and request._caller == GATEWAY:
                return await self._respond(
                    request._exchange or Exchange(self._streams, request), answer
                )
            try:
                return request.reply(answer) if request._is_open else None
            except CallError as error:
                if error.status != Status.EXHAUSTED or request.time_left == 0:
                    raise
                await asyncio.sleep(RETRY_S)
        return None

    async def _go_on(self, request: Request, pending: Answer | Awaitable[Answer]) -> None:
        try:
            answer = await pending if inspect.isawaitable(pending) else pending
            if not request._finish(answer):
                await self._reply(request, answer)
                _close(request, Status.FAILED)
        except Exception as error:
            _fail(request, error)
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)
            request.payload.free()
            _close(request, Status.FAILED)
            raise
        finally:
            del self.running[request]


def _close(request: Request, status: Status) -> None:
    if request._exchange:
        request._exchange.close(status)
        request._exchange = None
        request.payload.free()
    if request._is_open:
        request.fail(status)


def _fail(request: Request, error: Exception) -> None:
    if isinstance(error, CallError) and request._is_open:
        request.fail(error.status, error._culprit)
    if not isinstance(error, CallError) and not (request._exchange and request._exchange.is_gone):
        traceback.print_exception(error)
    # Its frames may hold buffers, which should not wait for the garbage collector.
    traceback.clear_frames(error.__traceback__)
    _close(request, error.status if isinstance(error, CallError) else Status.FAILED)
