"""The two places where a handler runs: in INIT itself, or in a child that is forked for it."""

import faulthandler
import marshal
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from offpath.function import forks
from offpath.function.handlers import Context, Event, Handler, Outcome, Overdue

#: How often a handler that catches `Overdue` is interrupted again.
_AGAIN_S = 0.1
#: How long after its deadline one that cannot be interrupted takes INIT with it.
#: It is less than the supervisor's 2 s, whose SIGKILL would leave no stack in the log.
_GRACE_S = 1.5
_PREFIX = 8
_CHUNK = 1 << 16


def call_here(handler: Handler, event: Event, context: Context) -> Outcome:
    is_running = True

    def interrupt(*_: object) -> None:
        if is_running:
            raise Overdue

    signal.signal(signal.SIGALRM, interrupt)
    faulthandler.dump_traceback_later(context.time_left + _GRACE_S, exit=True, file=2)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, max(context.time_left, 1e-3), _AGAIN_S)
            return handler.call(event, context)
        finally:
            is_running = False
    except Overdue:
        return handler.overdue()
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        forks.flush_output()


def _live(
    handler: Handler,
    event: Event,
    context: Context,
    parent: int,
    pipe: int,
    in_child: Callable[[], None],
) -> NoReturn:
    """A child's whole life. It runs no finaliser, since all that it has inherited is INIT's."""
    try:
        forks.die_with(parent)
        os.setpgid(0, 0)
        in_child()
        message = marshal.dumps(tuple(handler.call(event, context)))
        forks.flush_output()
        rest = memoryview(len(message).to_bytes(_PREFIX, "little") + message)
        while rest:
            rest = rest[os.write(pipe, rest) :]
        os._exit(0)
    finally:
        os._exit(1)


class Child:
    def __init__(
        self, handler: Handler, event: Event, context: Context, in_child: Callable[[], None]
    ) -> None:
        self._handler, self.deadline, parent = handler, context.deadline, os.getpid()
        self._heard = bytearray()
        #: Readable when it is time to `listen`.
        self.pipe, theirs = os.pipe()
        try:
            self.pid = os.fork()
            if self.pid == 0:
                _live(handler, event, context, parent, theirs, in_child)
        except OSError:
            os.close(self.pipe)
            raise
        finally:
            os.close(theirs)
        # It takes the number that has just been freed.
        #: Readable when it is time to `bury` it.
        self.pidfd = os.pidfd_open(self.pid)
        os.set_blocking(self.pipe, False)

    def listen(self) -> bool:
        """Returns whether there is more to hear."""
        with suppress(BlockingIOError):
            while more := os.read(self.pipe, _CHUNK):
                self._heard += more
            return False
        return not self._is_heard()

    def _is_heard(self) -> bool:
        return len(self._heard) == _PREFIX + int.from_bytes(self._heard[:_PREFIX], "little")

    def outcome(self) -> Outcome | None:
        return Outcome(*marshal.loads(self._heard[_PREFIX:])) if self._is_heard() else None

    def is_overdue(self) -> bool:
        return time.monotonic() >= self.deadline

    def kill(self) -> None:
        """With all that it has started."""
        self.deadline = float("inf")
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)

    def bury(self) -> Outcome:
        """What it has said, or else how it ended."""
        self.kill()
        self.listen()
        os.close(self.pipe)
        os.close(self.pidfd)
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        how = f"exited with status {code}"
        if code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        return self.outcome() or self._handler.failure(f"{how} before it had returned")
