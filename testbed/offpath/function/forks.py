"""What Python must do around a fork. The forks of `start = "fork"` are the library's own."""

import ctypes
import gc
import io
import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress

from offpath.function import generators, native

_VARIABLE = "OFFPATH_INIT"
_PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl
_KILL = ctypes.c_ulong(signal.SIGKILL)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that forked it ends."""
    _prctl(_PR_SET_PDEATHSIG, _KILL)
    if os.getppid() != parent:
        os._exit(1)


def print_by_lines() -> None:
    """Into a file or a pipe, Python would hold back what is printed, and lose it at SIGTERM."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.closed:
        sys.stdout.reconfigure(line_buffering=True)


def flush_output() -> None:
    """Before a fork, or each child would print again what is still buffered."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _obstacle() -> str | None:
    """What Python holds that a child cannot have its own of. The library looks for the rest."""
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        return "a second thread is running, and a child would not have it"
    if "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
        return "an event loop is running, which its children would share"
    return generators.obstacle()


def _prepare() -> Callable[[], None]:
    """Once the program has loaded. Returns what each child is to call."""
    flush_output()
    # A collection would write to every object, and so copy the whole heap into each child.
    gc.freeze()
    return generators.renewal()


class UnfitError(Exception):
    """Children of this process would not behave as new processes do."""


def prepare_own(beside_rdma: bool) -> Callable[[], None]:
    """For a process that forks by itself. Returns what each child is to call first."""
    if why := _obstacle() or native.prepare_forks(beside_rdma):
        raise UnfitError(why)
    renew = _prepare()

    def in_child() -> None:
        native.after_fork()
        renew()

    return in_child


def is_due() -> bool:
    """Whether this process is to become INIT. Children inherit the variable but not the socket."""
    with suppress(OSError):
        return _VARIABLE in os.environ and stat.S_ISSOCK(os.fstat(0).st_mode)
    return False


def serve() -> native.Endpoint:
    """Becomes INIT. Returns only in a child, with its attachment.

    No Python runs in INIT from here on, so one preparation holds for every fork. Each page that a
    child writes must first be copied, so all that can be is done beforehand.
    """
    if obstacle := _obstacle():
        flush_output()
        native.decline_fork(obstacle)
    return native.Endpoint(in_child=_prepare())
