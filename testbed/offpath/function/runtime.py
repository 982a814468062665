"""Calls and requests, blocking or on asyncio."""

import asyncio
import itertools
import math
import time
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any, NoReturn

from offpath.function import forks
from offpath.function.errors import CallError
from offpath.function.native import GATEWAY, Buffer, Endpoint, Request, Terms
from offpath.function.serving import Answer, Handler, Payload, Server, inherited
from offpath.function.streams import Streams

__all__ = ["Answer", "Call", "Function", "Handler", "Payload", "Request"]

#: Python runs signal handlers only between calls into the library, so none blocks for longer.
_SLICE_S = 0.2
#: Of one turn, before asyncio's other work gets its own.
_TURN_S = 0.001


class Call:
    """A call that is already under way. Await it, or `wait` for it."""

    __slots__ = ("__weakref__", "_culprit", "_function", "_name", "_outcome", "_waiters")

    def __init__(self, function: "Function", name: str) -> None:
        self._function, self._name = function, name
        self._outcome: Buffer | int | None = None
        self._waiters: tuple[asyncio.Future[None], ...] = ()

    def _end(self, outcome: Buffer | int, culprit: int = GATEWAY) -> None:
        self._outcome, self._culprit = outcome, culprit
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    def wait(self) -> Buffer:
        """Blocks until the call ends. Returns the reply or raises `CallError`."""
        while self._outcome is None:
            self._function._step(_SLICE_S)
        if isinstance(self._outcome, int):
            raise CallError(self._outcome, self._name, self._culprit)
        return self._outcome

    def __await__(self) -> Generator[Any, None, Buffer]:
        if self._outcome is None:
            waiter = self._function._join_loop().create_future()
            self._waiters += (waiter,)
            yield from waiter
        return self.wait()


class Function:
    """This process's attachment to its node. Other threads and forked children make their own.

    With `start = "fork"` the first one is where the program forks: it returns in each instance.
    """

    def __init__(self) -> None:
        self._tags = itertools.count()
        self._calls: dict[int, Call] = {}
        self._requests: deque[Request] = deque()
        self._stopped: CallError | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self._is_turn_due = False
        self._streams: Streams | None = None
        self._server: Server | None = None
        self._ended = asyncio.Event()
        #: Those of the request which `recv` gave last.
        self._terms: Terms | None = None
        forks.print_by_lines()
        # Last, so that no forked replica has to do the rest.
        self._endpoint = forks.serve() if forks.is_due() else Endpoint()

    def alloc(self) -> Buffer:
        """A buffer from the tenant's pool, with no bytes in it yet."""
        return self._endpoint.alloc()

    def call(self, name: str, payload: Payload = b"", timeout: float | None = None) -> Call:
        """Starts a call. A `Buffer` is handed over as it is; anything else is copied into one.

        It ends within `timeout` seconds and, inside `serve`, by the deadline of the request being
        handled. With neither it has five seconds.
        """
        return self._start(name, payload, timeout, True)

    def send(self, name: str, payload: Payload = b"", timeout: float | None = None) -> Call:
        """Sends a message that gets no reply. The `Call` ends once the receiver has taken it."""
        return self._start(name, payload, timeout, False)

    def _start(self, name: str, payload: Payload, timeout: float | None, wants_reply: bool) -> Call:
        tag, terms = next(self._tags), inherited.get() or self._terms
        self._endpoint.start(tag, name, payload, timeout, terms, wants_reply)
        call = self._calls[tag] = Call(self, name)
        return call

    def join(self, calls: Iterable[Call]) -> list[Buffer]:
        """Starts every call, then blocks for their replies. Under asyncio, use `gather`."""
        return [call.wait() for call in list(calls)]

    def recv(self, timeout: float | None = None) -> Request:
        """Blocks for the next request or message, or raises `TimeoutError`."""
        give_up = math.inf if timeout is None else time.monotonic() + timeout
        while not self._requests:
            left = min(max(give_up - time.monotonic(), 0), _SLICE_S)
            if not self._step(left) and time.monotonic() >= give_up:
                raise TimeoutError("no request arrived")
        self._terms = self._requests[0]._trace
        return self._requests.popleft()

    def _step(self, timeout: float) -> bool:
        """Takes in one event. Returns whether there was one."""
        if (event := self._endpoint.next(timeout)) is not None:
            self._take(event)
        return event is not None

    def _take(self, event: Request | tuple[int, Buffer | int, int]) -> None:
        if isinstance(event, tuple):
            tag, outcome, culprit = event
            self._calls.pop(tag)._end(outcome, culprit)
        elif not (event._is_piece and self._streams and self._streams.hear(event)):
            self._requests.append(event)

    def _join_loop(self) -> asyncio.AbstractEventLoop:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._alarm, self._is_turn_due = loop, None, False
            loop.add_reader(self._endpoint.fileno(), self._on_readable)
            self._endpoint.watch(self._turn_soon)
            self._turn_soon()
        return loop

    def _on_readable(self) -> None:
        self._endpoint.notify()
        if not self._is_turn_due:
            self._turn()

    def _on_alarm(self) -> None:
        self._alarm = None
        self._turn_soon()

    def _turn_soon(self) -> None:
        if self._loop and not self._loop.is_closed() and not self._is_turn_due:
            self._is_turn_due = True
            self._loop.call_soon(self._turn)

    def _work(self) -> bool:
        """Returns whether more may be waiting."""
        server, requests, calls, linger = (
            self._server,
            self._requests,
            self._calls,
            self._endpoint.linger,
        )
        # Only asyncio's own loops tell whether they have work.
        others, end = getattr(self._loop, "_ready", True), time.monotonic() + _TURN_S
        while (left := end - time.monotonic()) > 0:
            if server and requests:
                server.start(requests.popleft())
                continue
            # While it waits here, the loop's sockets and timers do not get their turn.
            may_wait = server and not others and len(server.running) <= len(calls)
            if (event := linger(left if may_wait else 0)) is None:
                return bool(others) or time.monotonic() >= end
            self._take(event)
            del event
        return True

    def _turn(self) -> None:
        assert self._loop
        self._is_turn_due = False
        self._endpoint.wake()
        try:
            has_more = self._work()
        except CallError as error:
            self._stopped = error
            self._loop.remove_reader(self._endpoint.fileno())
            self._ended.set()
            while self._calls:
                self._calls.popitem()[1]._end(error.status)
            return
        if has_more or (wait := self._endpoint.arm()) == 0:
            self._turn_soon()
        elif wait is not None and not (
            self._alarm and self._alarm.when() <= self._loop.time() + wait
        ):
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_later(wait, self._on_alarm)

    def serve(self, handler: Handler, *, stream: bool = False) -> NoReturn:
        """Replies to every request with what `handler` returns. An `async` one runs many at once.

        A handler that raises fails its own request only. Ends with `CallError` once detached.
        With `stream`, it starts before a long body has arrived, and reads `Request.pieces`.
        """
        asyncio.run(self.serve_async(handler, stream=stream))

    async def serve_async(self, handler: Handler, *, stream: bool = False) -> NoReturn:
        """`serve`, on a loop that is already running."""
        self._join_loop()
        self._streams = self._streams or Streams(self._endpoint)
        self._server, self._ended = Server(handler, self._streams, stream), asyncio.Event()
        try:
            self._turn_soon()
            while not self._stopped:
                await self._ended.wait()
        finally:
            self._server = None
        raise self._stopped
