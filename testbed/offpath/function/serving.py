"""Runs a handler for each request, as a task of asyncio."""

import asyncio
import inspect
import io
import math
import sys
import time
import traceback
from collections.abc import AsyncIterable, Awaitable, Callable
from contextvars import ContextVar

from offpath.function.abi import GATEWAY, CallError, Status, library
from offpath.function.attachment import Answer, Request, Terms
from offpath.function.buffer import Buffer, Bytes
from offpath.function.http import Response
from offpath.function.streams import RETRY_S, Exchange, Streams

Handler = Callable[[Request], Answer | Awaitable[Answer]]

LONGEST_S = 3600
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
        self._running: dict[asyncio.Task[None], Request | None] = {}
        self._is_watching, self._collected = False, 0

    def start(self, request: Request) -> None:
        task = asyncio.create_task(self._handle(request))
        self._running[task] = request
        task.add_done_callback(self._running.pop)
        if not self._is_watching:
            self._watch()

    def _watch(self) -> None:
        now = time.monotonic()
        for task, request in list(self._running.items()):
            if (
                request
                and request.deadline + (_GRACE_S if request.wants_reply else LONGEST_S) < now
            ):
                self._running[task] = None
                if not (request._exchange and request._exchange.is_gone):
                    print(
                        "offpath: cancelling a handler that is beyond its deadline", file=sys.stderr
                    )
                task.cancel()
        self._is_watching = bool(self._running)
        if self._is_watching:
            asyncio.get_running_loop().call_later(_GRACE_S / 4, self._watch)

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

    def _is_short(self, response: Response) -> bool:
        body, room = response.body, self._streams.room
        if isinstance(body, bytes | str) and len(body) < room // 8 and not response.headers:
            return True
        return (
            isinstance(body, Buffer | Bytes)
            and len(_raw(body) if isinstance(body, str | memoryview) else body)
            + len(response.header_lines())
            <= room
        )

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

    async def _run(self, request: Request) -> None:
        if request.wants_reply and request.time_left == 0:
            raise CallError(Status.DEADLINE)
        if request._is_piece:
            exchange = Exchange(self._streams, request)
            if not self._is_streaming and not await self._collect(request, exchange):
                return
        answer = self._handler(request)
        answer = await answer if inspect.isawaitable(answer) else answer
        if isinstance(answer, Response) and request._caller == GATEWAY:
            if not request._exchange and request._responder and not self._is_short(answer):
                Exchange(self._streams, request)
            if request._exchange:
                await self._respond(request._exchange, answer)
                return
        while request._responder:
            try:
                request.reply(answer)
            except CallError as error:
                if error.status != Status.EXHAUSTED or request.time_left == 0:
                    raise
                await asyncio.sleep(RETRY_S)

    async def _handle(self, request: Request) -> None:
        inherited.set(
            request._terms if request.wants_reply else Terms(math.inf, request._terms.mark)
        )
        status = Status.FAILED
        try:
            await self._run(request)
        except Exception as error:
            if isinstance(error, CallError):
                status = error.status
                if request._responder:
                    library().offpath_fail_because_of(
                        request._responder.take(), status, error._culprit
                    )
            elif not (request._exchange and request._exchange.is_gone):
                traceback.print_exc()
            # Its frames may hold buffers, which should not wait for the garbage collector.
            traceback.clear_frames(error.__traceback__)
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)
            request.payload.free()
            raise
        finally:
            if request._exchange:
                request._exchange.close(status)
                request._exchange = None
                request.payload.free()
            request._responder.close()
            request._function._turn_soon()
