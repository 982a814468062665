"""An attachment to a node, and its requests. INIT needs no more, and so starts without asyncio."""

import ctypes
import io
import sys
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from offpath.function.abi import IS_PIECE, IS_TRACED, Event, Status, check, library
from offpath.function.buffer import Buffer, Bytes, Handle, Home
from offpath.function.http import HttpRequest, Response

if TYPE_CHECKING:
    from offpath.function.streams import Exchange

Payload = Buffer | Bytes
Answer = Payload | Response | None


def print_by_lines() -> None:
    """Into a file or a pipe, Python would hold back what is printed, and lose it at SIGTERM."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True)


class Terms:
    """What a request's calls inherit. It may outlive the request, so it holds no buffer."""

    __slots__ = ("deadline", "mark")

    def __init__(self, deadline: float, mark: int = 0) -> None:
        self.deadline, self.mark = deadline, mark


class Request:
    """A request or a message. Dropping a request unanswered fails its call."""

    _is_piece = False
    _exchange: "Exchange | None" = None

    def __init__(self, function: "Attachment", event: Event) -> None:
        self._function, self._caller = function, event.caller
        self.payload = Buffer(function._home, event.payload)
        self.wants_reply = bool(event.wants_reply)
        self._terms = Terms(time.monotonic() + event.time_left_ms / 1000)
        fail, gone = library().offpath_fail, "this request has already been answered"
        self._responder = Handle(
            function._home, event.responder, lambda it: fail(it, Status.FAILED), gone
        )
        if event.flags:
            self._is_piece = bool(event.flags & IS_PIECE)
            if event.flags & IS_TRACED:
                handle = function._handle.get()
                self._terms.mark = library().offpath_take_mark(handle, event.responder)

    @property
    def deadline(self) -> float:
        """On the clock of `time.monotonic`."""
        return self._terms.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._terms.deadline = deadline

    @property
    def caller(self) -> str:
        return bytes(library().offpath_name_of(self._function._handle.get(), self._caller)).decode()

    @property
    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def http(self) -> HttpRequest:
        return self._exchange.http if self._exchange else HttpRequest.parse(self.payload)

    async def pieces(self) -> AsyncIterator[bytes]:
        """The body of an HTTP request as it arrives, under `serve(handler, stream=True)`."""
        if body := self.http().body:
            yield body
        while self._exchange and (piece := await self._exchange.read()):
            yield piece

    def reply(self, answer: Answer = None) -> None:
        self._responder.get()
        buffer = self._function._buffer
        if isinstance(answer, Response):
            if not isinstance(answer.body, Buffer | Bytes):
                raise TypeError("only a handler under `serve` can return a body piece by piece")
            answer = answer.seal(buffer(answer.body))
        payload = None if answer is None else buffer(answer).give_up()
        library().offpath_reply(self._responder.take(), payload)
        self._function._turn_soon()

    def fail(self, status: Status = Status.FAILED) -> None:
        library().offpath_fail(self._responder.take(), status)
        self._function._turn_soon()


def attach() -> int:
    why = ctypes.c_char_p()
    pointer: int | None = library().offpath_attach(ctypes.byref(why))
    if not pointer:
        raise OSError((why.value or b"").decode())
    return pointer


class Attachment:
    def __init__(self, pointer: int) -> None:
        """Takes over what `attach` has returned."""
        self._home = Home()
        self._handle = Handle(self._home, pointer, library().offpath_detach, "it was closed")

    def alloc(self) -> Buffer:
        """A buffer from the tenant's pool, with no bytes in it yet."""
        pointer = ctypes.c_void_p()
        check(library().offpath_alloc(self._handle.get(), ctypes.byref(pointer)))
        return Buffer(self._home, pointer.value or 0)

    def _buffer(self, payload: Payload) -> Buffer:
        if isinstance(payload, Buffer):
            return payload if payload.capacity else self.alloc()
        return self.alloc().append(payload)

    def _next_event(self, timeout_ms: int) -> Event | None:
        event = Event()
        status = library().offpath_recv(self._handle.get(), ctypes.byref(event), timeout_ms)
        if status == Status.DEADLINE:
            return None
        check(status)
        return event

    def _turn_soon(self) -> None:
        """Called after any use of the library, for the sake of an event loop."""
