"""The fork server that a function becomes when its manifest says `start = "fork"`.

The supervisor and INIT exchange one JSON value a packet:

| From | Message | Means |
|---|---|---|
| INIT | `"Ready"` | The program has loaded. |
| supervisor | `{"Fork": {"id": 7}}` | Start an instance. |
| INIT | `{"Forked": {"id": 7, "pid": 12}}`, with a pidfd | It exists. |
| INIT | `{"Failed": {"id": 7, "reason": "…"}}` | It does not. |
| INIT | `{"Ended": {"id": 7, "status": 0}}` | It has ended, with this status from `waitpid`. |

INIT exits when the supervisor hangs up, and its children die with it.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

VARIABLE = "OFFPATH_INIT_FD"
#: Holds the supervisor's id of an instance, which the library passes on as it attaches.
_REPLICA = "OFFPATH_REPLICA"
_LONGEST_ORDER = 256
_PR_SET_PDEATHSIG = 1

T = TypeVar("T")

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


def _take_socket() -> socket.socket:
    # Programs that an instance starts are not fork servers.
    given = int(os.environ.pop(VARIABLE))
    control = socket.socket(fileno=os.dup(given))
    if given == 0:
        with open(os.devnull) as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), 0)
    else:
        os.close(given)
    return control


def _check_forkable() -> None:
    if threading.active_count() > 1:
        problem = "a second thread is running, and a child would not have it"
    elif "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop():
        problem = "an event loop is running, and all children would share it"
    else:
        return
    raise RuntimeError(f'cannot use `start = "fork"`: {problem}; make the Function first')


def serve(attach: Callable[[], T]) -> T:
    """Forks on the supervisor's orders. Returns only in a child, what `attach` gave there.

    Every page that the child writes must first be copied, so it does little else.
    """
    _check_forkable()
    control, parent = _take_socket(), os.getpid()
    line, watched = control.fileno(), select.poll()
    watched.register(line, select.POLLIN)
    #: The supervisor's id and the process id, by pidfd.
    children: dict[int, tuple[int, int]] = {}

    def report(message: object, *fds: int) -> None:
        socket.send_fds(control, [json.dumps(message).encode()], fds)

    prepare()
    with suppress(ConnectionError):
        report("Ready")
        while True:
            for fd, _ in watched.poll():
                if fd != line:
                    serial, pid = children.pop(fd)
                    watched.unregister(fd)
                    os.close(fd)
                    report({"Ended": {"id": serial, "status": os.waitpid(pid, 0)[1]}})
                    continue
                if not (order := control.recv(_LONGEST_ORDER)):
                    raise ConnectionResetError
                serial = json.loads(order)["Fork"]["id"]
                os.environ[_REPLICA] = str(serial)
                try:
                    pid = os.fork()
                except OSError as error:
                    report({"Failed": {"id": serial, "reason": f"cannot fork: {error}"}})
                    continue
                if pid == 0:
                    die_with(parent)
                    outcome = attach()
                    for pidfd in children:
                        os.close(pidfd)
                    control.close()
                    return outcome
                children[pidfd := os.pidfd_open(pid)] = serial, pid
                watched.register(pidfd, select.POLLIN)
                report({"Forked": {"id": serial, "pid": pid}}, pidfd)
    os._exit(0)
