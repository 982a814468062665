"""The handlers whose starts are timed and checked. This file is copied to where they run.

Each says when it had a queue pair that it could use, and then moves data through it.
"""

import ctypes
import json
import os
import select
import time
from collections.abc import Callable
from typing import Any

from offpath.function import Context, HttpRequest
from offpath.function.pool import Pool
from offpath.verbs.shared import SharedQueue

LENGTH = 4096
_SOURCE, _READ, _ECHO = (slice(it * LENGTH, (it + 1) * LENGTH) for it in range(3))

Report = dict[str, Any]

_loaded_ns = time.monotonic_ns()
_forked_ns = 0


def _note_fork() -> None:
    global _forked_ns
    _forked_ns = time.monotonic_ns()


os.register_at_fork(before=_note_fork)
if "SET_UP" in os.environ:
    # As the paper imports pyverbs before it forks.
    ctypes.CDLL("librdmacm.so.1")


def _report(ready_ns: int, path: str, verified: list[str]) -> Report:
    times = {"loaded_ns": _loaded_ns, "forked_ns": _forked_ns, "ready_ns": ready_ns}
    return times | {"path": path, "verified": verified, "kernel": os.uname().release}


def _verify(memory: Any, *transfers: Callable[[], object]) -> list[str]:
    """Random bytes go to the peer and back by a write and a read, and then by a send."""
    memory[_SOURCE] = data = os.urandom(LENGTH)
    for transfer in transfers:
        transfer()
    found = {"WRITE": _READ, "READ": _READ, "SEND": _ECHO}
    return [name for name, where in found.items() if memory[where] == data]


def none(_event: HttpRequest, _context: Context) -> Report:
    return _report(time.monotonic_ns(), "none", [])


def swift(_event: HttpRequest, context: Context) -> Report:
    mr, qp = context.mr, context.qps[0]
    ready_ns = time.monotonic_ns()
    echo = qp.receive(mr, LENGTH, offset=_ECHO.start)
    verified = _verify(
        mr.buffer,
        lambda: qp.write(mr, LENGTH).wait(),
        lambda: qp.read(mr, LENGTH, offset=_READ.start).wait(),
        lambda: qp.send(mr, LENGTH).wait(),
        echo.wait,
    )
    return _report(ready_ns, "relayed" if context.is_relayed else "direct", verified)


def stock(event: HttpRequest, context: Context) -> Report:
    """It opens the device, registers memory and connects, with the code that INIT uses."""
    settings = {"peers": [os.environ["SET_UP"]], "queue_pairs": 1, "spare": 0}
    pool = Pool(json.dumps(settings), forks=False)
    while not (lease := pool.take(1)):
        select.select([pool], [], [])
        pool.acknowledge()
    return swift(event, Context(context.start, context.deadline, lease))


def shared(_event: HttpRequest, _context: Context) -> Report:
    with SharedQueue(os.environ["BROKER"]) as queue:
        ready_ns = time.monotonic_ns()
        verified = _verify(
            queue.region,
            lambda: queue.write(0, LENGTH),
            lambda: queue.read(_READ.start, LENGTH),
            lambda: queue.send(0, LENGTH, _ECHO.start),
        )
    return _report(ready_ns, "shared", verified)
