"""Bodies that are longer than a buffer, or come bit by bit.

`stack/plane/http/src/stream.rs` describes the protocol.
"""

import asyncio
import itertools
import math
import struct
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from offpath.function.errors import CallError, Status
from offpath.function.http import HttpRequest
from offpath.function.native import Endpoint, Request

_PIECE, _ENVELOPE = struct.Struct("<HI?c"), struct.Struct("<IHBc")
_LONGEST_HOLD_S, _SILENCE_S, _SWEEP_S = 2.0, 30.0, 0.5
#: Between looks for a free buffer.
RETRY_S = 0.005


def _parse_head(payload: bytes) -> HttpRequest:
    _, target_size, method_size, _ = _ENVELOPE.unpack(payload[-_ENVELOPE.size :])
    end = method_size + target_size
    path, _, query = payload[method_size:end].decode().partition("?")
    lines = payload[end : -_ENVELOPE.size].decode("latin-1")
    return HttpRequest(payload[:method_size].decode(), path, query, lines, b"")


async def pieces(request: Request) -> AsyncIterator[bytes]:
    if body := request.http().body:
        yield body
    while request._exchange and (piece := await request._exchange.read()):
        yield piece


class Streams:
    """Those that an instance has open."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.pin, size = endpoint.take_pieces()
        #: What fits a buffer beside a trailer.
        self.room = size - _PIECE.size
        self.open: dict[int, Exchange] = {}
        self._numbers, self._is_sweeping = itertools.count(1), False

    def add(self, exchange: "Exchange") -> int:
        self.open[number := next(self._numbers) % (1 << 32)] = exchange
        if not self._is_sweeping:
            self._sweep()
        return number

    def _sweep(self) -> None:
        for exchange in list(self.open.values()):
            exchange.review(time.monotonic())
        self._is_sweeping = bool(self.open)
        if self._is_sweeping:
            asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)

    def hear(self, call: Request) -> bool:
        """Returns False for the head of a new request."""
        payload = bytes(call.payload)
        _, number, is_last, kind = _PIECE.unpack(payload[-_PIECE.size :])
        if kind == b"q":
            return False
        call.payload.free()
        if exchange := self.open.get(number):
            exchange.hear(call, kind, payload[: -_PIECE.size], is_last)
        else:
            call.fail()
        return True


class Exchange:
    """An HTTP request and its response, whether those come whole or in pieces.

    Reading and writing raise `ConnectionResetError` once the client has gone.
    """

    def __init__(self, streams: Streams, request: Request, http: HttpRequest | None = None) -> None:
        self._streams, self._request = streams, request
        self.has_more_body = request._is_piece
        self.has_begun = self.is_gone = self.is_over = False
        self.http = http or (
            _parse_head(bytes(request.payload)) if request._is_piece else request.http()
        )
        #: The call that the next part of the response answers, and since when a `Next` has waited.
        self._asker: Request | None = request
        self._asked, self._heard = math.inf, time.monotonic()
        self._pushed: tuple[Request, bytes, bool] | None = None
        self._number, self._changed = 0, asyncio.Event()
        self._stay: object = None
        request._exchange = self

    def _trailer(self, kind: bytes, is_last: bool = False) -> bytes:
        """The first makes it a stream, which no deadline bounds."""
        if not self._number:
            self._stay = self._streams.endpoint.stay()
            self._heard, self._request.deadline = time.monotonic(), math.inf
            self._number = self._streams.add(self)
        return _PIECE.pack(self._streams.pin, self._number, is_last, kind)

    def hear(self, call: Request, kind: bytes, data: bytes, is_last: bool) -> None:
        self._heard = time.monotonic()
        if kind == b"p":
            self._pushed = call, data, is_last
        elif kind == b"n":
            self._asker, self._asked = call, self._heard
        else:
            call.reply()
            if kind == b"c":
                self._lose()
        self._changed.set()

    def review(self, now: float) -> None:
        if now - self._heard > _SILENCE_S:
            self._lose()
        elif self._asker and now - self._asked > _LONGEST_HOLD_S:
            self._asker.reply()
            self._asker = None

    def _lose(self) -> None:
        self.is_gone, self._request.deadline = True, time.monotonic()
        self.close()

    def close(self, status: Status = Status.FAILED) -> None:
        """Fails the request, unless its response is whole."""
        self._streams.open.pop(self._number, None)
        for call in filter(None, (self._asker, self._pushed and self._pushed[0])):
            if call._is_open:
                call.fail(status)
        self._asker = self._pushed = self._stay = None
        self.is_over = True
        self._changed.set()

    async def _until(self, is_so: Callable[[], object]) -> None:
        while not is_so():
            if self.is_over:
                raise ConnectionResetError("the client has gone")
            self._changed.clear()
            await self._changed.wait()

    async def ended(self) -> None:
        await self._until(lambda: self.is_over)

    async def _send(self, payload: bytes) -> None:
        while True:
            await self._until(lambda: self._asker)
            assert self._asker
            # Its buffer is then free for the answer.
            self._asker.payload.free()
            try:
                self._asker.reply(payload)
            except CallError as error:
                if error.status != Status.EXHAUSTED:
                    raise
                await asyncio.sleep(RETRY_S)
            else:
                self._asker = None
                return

    async def accept(self) -> None:
        """Lets the client send a body that is longer than a buffer."""
        if self.has_more_body and not self._number:
            await self._send(self._trailer(b"a"))

    async def read(self) -> bytes:
        """The next piece of such a body, or nothing at its end."""
        while self.has_more_body:
            await self.accept()
            await self._until(lambda: self._pushed)
            assert self._pushed
            (call, data, is_last), self._pushed = self._pushed, None
            self.has_more_body = not is_last
            call.reply()
            if data:
                return data
        return b""

    def headers(self) -> list[tuple[str, str]]:
        """With names in lower case, and with the framing that the gateway has taken off."""
        lines = (line.partition(":") for line in self.http.header_lines.split("\r\n")[:-1])
        pairs = [(name.lower(), value.strip()) for name, _, value in lines]
        if self._request._is_piece:
            return pairs + [("transfer-encoding", "chunked")] * (
                "content-length" not in dict(pairs)
            )
        has_body = bool(self.http.body) or self.http.method != "GET"
        return pairs + [("content-length", str(len(self.http.body)))] * has_body

    def linger(self) -> None:
        """Lets the handler go on after its response, as a web application's background tasks do."""
        self._request.deadline = math.inf

    def with_body(self, body: bytes) -> None:
        self.http = replace(self.http, body=body)

    async def begin(self, status: int, lines: bytes) -> None:
        """Sends the head of a response, whose body `write` then gives."""
        await self.accept()
        self.has_begun = True
        await self._send(lines + status.to_bytes(2, "little") + self._trailer(b"s"))

    async def write(self, data: bytes, is_last: bool) -> None:
        room, view = self._streams.room, memoryview(data)
        for start in range(0, max(len(data), is_last), room):
            trailer = self._trailer(b"d", is_last and start + room >= len(data))
            await self._send(b"".join([view[start : start + room], trailer]))
        if is_last:
            self.close()

    async def respond(self, status: int, lines: bytes, body: bytes) -> None:
        if len(lines) + len(body) <= self._streams.room:
            await self._send(body + lines + _ENVELOPE.pack(len(body), status, 0, b"S"))
            self.close()
        else:
            await self.begin(status, b"Content-Length: %d\r\n%b" % (len(body), lines))
            await self.write(body, is_last=True)
