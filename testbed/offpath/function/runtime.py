"""Calls and requests, blocking or on asyncio."""

import asyncio
import ctypes
import itertools
import math
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, NoReturn
from weakref import WeakValueDictionary

from offpath.function import forks
from offpath.function.abi import GATEWAY, CallError, check, library
from offpath.function.attachment import Answer, Attachment, Payload, Request, attach, print_by_lines
from offpath.function.buffer import Buffer
from offpath.function.serving import LONGEST_S, Handler, Server, inherited
from offpath.function.streams import Streams

__all__ = ["Answer", "Call", "Function", "Handler", "Payload", "Request"]

#: Python runs signal handlers only between calls into the library, so none blocks for longer.
_SLICE_MS = 200
#: Events taken in one turn, before asyncio's other work gets its own.
_BATCH = 256


class Call:
    """A call that is already under way. Await it, or `wait` for it."""

    def __init__(self, function: "Function", name: str) -> None:
        self._function, self._name = function, name
        self._outcome: Buffer | int | None = None
        self._ended, self._culprit = asyncio.Event(), GATEWAY

    def _end(self, outcome: Buffer | int, culprit: int = GATEWAY) -> None:
        self._outcome, self._culprit = outcome, culprit
        self._ended.set()

    def wait(self) -> Buffer:
        """Blocks until the call ends. Returns the reply or raises `CallError`."""
        while self._outcome is None:
            self._function._step(_SLICE_MS)
            self._function._turn_soon()
        if isinstance(self._outcome, int):
            raise CallError(self._outcome, self._name, self._culprit)
        return self._outcome

    def __await__(self) -> Generator[Any, None, Buffer]:
        self._function._join_loop()
        yield from self._ended.wait().__await__()
        return self.wait()


class Function(Attachment):
    """This process's attachment to its node. Other threads and forked children make their own.

    With `start = "fork"` the first one is where the program forks: it returns in each instance.
    """

    def __init__(self) -> None:
        self._targets: dict[str, int] = {}
        self._tags = itertools.count()
        self._calls: WeakValueDictionary[int, Call] = WeakValueDictionary()
        self._requests: deque[Request] = deque()
        self._arrived = asyncio.Event()
        self._stopped: CallError | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._next_turn: asyncio.Handle | None = None
        self._is_turn_due = False
        self._streams: Streams | None = None
        #: That of the request which `recv` gave last.
        self._mark = 0
        print_by_lines()
        # Last, so that no forked replica has to do the rest.
        super().__init__(forks.serve() if forks.is_due() else attach())

    def call(self, name: str, payload: Payload = b"", timeout: float | None = None) -> Call:
        """Starts a call. A `Buffer` is handed over as it is; anything else is copied into one.

        It ends within `timeout` seconds and, inside `serve`, by the deadline of the request being
        handled. With neither it has five seconds.
        """
        return self._start(library().offpath_start_call, name, payload, timeout)

    def send(self, name: str, payload: Payload = b"", timeout: float | None = None) -> Call:
        """Sends a message that gets no reply. The `Call` ends once the receiver has taken it."""
        return self._start(library().offpath_send, name, payload, timeout)

    def _start(self, start: Any, name: str, payload: Payload, timeout: float | None) -> Call:
        handle = self._handle.get()
        if name not in self._targets:
            target = ctypes.c_uint16()
            encoded = name.encode().replace(b"\0", b"?")
            check(library().offpath_resolve(handle, encoded, ctypes.byref(target)), name)
            self._targets[name] = target.value
        if (terms := inherited.get()) and terms.deadline < math.inf:
            left = terms.deadline - time.monotonic()
            timeout = left if timeout is None else min(left, timeout)
        limit = -1 if timeout is None else math.ceil(min(max(timeout, 0), LONGEST_S) * 1000)
        pointer, mark = self._buffer(payload).give_up(), terms.mark if terms else self._mark
        if mark:
            library().offpath_follow(handle, mark)
        started = start(handle, self._targets[name], pointer, limit)
        if mark:
            library().offpath_follow(handle, 0)
        tag = next(self._tags)
        call = self._calls[tag] = Call(self, name)
        library().offpath_detach_call(started, tag)
        self._turn_soon()
        return call

    def join(self, calls: Iterable[Call]) -> list[Buffer]:
        """Starts every call, then blocks for their replies. Under asyncio, use `gather`."""
        return [call.wait() for call in list(calls)]

    def recv(self, timeout: float | None = None) -> Request:
        """Blocks for the next request or message, or raises `TimeoutError`."""
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        self._turn_soon()
        while not self._requests:
            left_ms = math.ceil(min(max(give_up - time.monotonic(), 0) * 1000, _SLICE_MS))
            if not self._step(left_ms) and time.monotonic() >= give_up:
                raise TimeoutError("no request arrived")
        self._mark = self._requests[0]._terms.mark
        return self._requests.popleft()

    def _step(self, timeout_ms: int) -> bool:
        """Takes in one event. Returns whether there was one."""
        if (event := self._next_event(timeout_ms)) is None:
            return False
        if event.responder:
            request = Request(self, event)
            if not (request._is_piece and self._streams and self._streams.hear(request)):
                self._requests.append(request)
                self._arrived.set()
        else:
            outcome = event.status or Buffer(self._home, event.payload)
            if call := self._calls.pop(event.tag, None):
                call._end(outcome, event.caller)
        return True

    def _join_loop(self) -> None:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._arrived, self._is_turn_due = loop, asyncio.Event(), False
            loop.add_reader(library().offpath_fd(self._handle.get()), self._on_readable)
            self._turn_soon()

    def _on_readable(self) -> None:
        library().offpath_notify(self._handle.get())
        self._turn_soon()

    def _turn_soon(self) -> None:
        """Any use of the library may have undone its preparations for sleep."""
        if self._loop and not self._loop.is_closed() and not self._is_turn_due:
            self._is_turn_due = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        assert self._loop
        self._is_turn_due = False
        if self._next_turn:
            self._next_turn.cancel()
        try:
            all(self._step(0) for _ in range(_BATCH))
        except CallError as error:
            self._stopped = error
            self._loop.remove_reader(library().offpath_fd(self._handle.get()))
            self._arrived.set()
            for call in list(self._calls.values()):
                call._end(error.status)
            return
        if (wait_ms := library().offpath_arm(self._handle.get())) >= 0:
            self._next_turn = self._loop.call_later(wait_ms / 1000, self._turn_soon)

    def serve(self, handler: Handler, *, stream: bool = False) -> NoReturn:
        """Replies to every request with what `handler` returns. An `async` one runs many at once.

        A handler that raises fails its own request only. Ends with `CallError` once detached.
        With `stream`, it starts before a long body has arrived, and reads `Request.pieces`.
        """
        asyncio.run(self.serve_async(handler, stream=stream))

    async def serve_async(self, handler: Handler, *, stream: bool = False) -> NoReturn:
        """`serve`, on a loop that is already running."""
        self._join_loop()
        self._streams = self._streams or Streams(self)
        server = Server(handler, self._streams, stream)
        while not self._stopped:
            self._arrived.clear()
            while self._requests:
                server.start(self._requests.popleft())
            await self._arrived.wait()
        raise self._stopped
