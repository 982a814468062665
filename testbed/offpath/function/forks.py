"""What Python must do around a fork. The forks of `start = "fork"` are the library's own."""

import ctypes
import gc
import os
import signal
import stat
import sys
from contextlib import suppress

from offpath.function.abi import library

_VARIABLE = "OFFPATH_INIT"
_PR_SET_PDEATHSIG = 1

_prctl = ctypes.CDLL(None).prctl
_KILL = ctypes.c_ulong(signal.SIGKILL)


def die_with(parent: int) -> None:
    """Has the kernel kill this process when the thread that forked it ends."""
    _prctl(_PR_SET_PDEATHSIG, _KILL)
    if os.getppid() != parent:
        os._exit(1)


def flush_output() -> None:
    """Before a fork, or each child would print again what is still buffered."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def prepare() -> None:
    """Once the program has loaded."""
    flush_output()
    # A collection would write to every object, and so copy the whole heap into each child.
    gc.freeze()


def is_due() -> bool:
    """Whether this process is to become INIT. Children inherit the variable but not the socket."""
    with suppress(OSError):
        return _VARIABLE in os.environ and stat.S_ISSOCK(os.fstat(0).st_mode)
    return False


def _check_forkable() -> None:
    if "threading" in sys.modules and sys.modules["threading"].active_count() > 1:
        problem = "a second thread is running, and a child would not have it"
    elif "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
        problem = "an event loop is running, and all children would share it"
    else:
        return
    raise RuntimeError(f'cannot use `start = "fork"`: {problem}; make the Function first')


def serve() -> int:
    """Becomes INIT. Returns only in a child, with its attachment.

    No Python runs in INIT from here on, so one preparation holds for every fork. Each page that a
    child writes must first be copied, so all that can be is done beforehand.
    """
    _check_forkable()
    # Unlike CDLL it keeps the interpreter's lock, as `os.fork` does.
    attach = ctypes.PyDLL(library()._name).offpath_attach_forking
    attach.restype = ctypes.c_void_p
    why, python = ctypes.c_char_p(), ctypes.pythonapi
    reason, in_child = ctypes.byref(why), python.PyOS_AfterFork_Child
    prepare()
    python.PyOS_BeforeFork()
    pointer: int | None = attach(reason)
    in_child()
    if not pointer:
        raise OSError((why.value or b"").decode())
    return pointer
