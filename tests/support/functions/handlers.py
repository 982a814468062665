"""A handler that does what its path names, with the JSON in the body as its arguments."""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

from offpath.function import Response

kept = []


def main(event, context):
    if isinstance(event, bytes):
        return event.upper() if event != b"raise" else fail(context)
    return globals()[event.path.rpartition("/")[2]](context, **json.loads(event.body) or {})


def who(context):
    kept.append(None)
    init = os.getppid() if context.start == "fork" else os.getpid()
    return {"pid": os.getpid(), "init": init, "calls": len(kept), "start": context.start}


def fail(_context):
    raise ValueError("no such <thing> é")


def leave(_context):
    sys.exit(3)


def sleep(_context, seconds=3600):
    time.sleep(seconds)


def spin(_context):
    while True:
        with contextlib.suppress(Exception):
            sum(range(1000))


def deaf(_context):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(3600)


def spawn(_context, seconds):
    os.spawnlp(os.P_WAIT, "sleep", "sleep", seconds)


def crash(_context):
    ctypes.string_at(0)


def vanish(_context):
    os._exit(0)


async def later(_context):
    await sys.modules["asyncio"].sleep(0)
    return "later"


def give(_context, expression):
    return eval(expression, {"Response": Response})


def pairs(context):
    return [it.peer for it in context.qps]


def put(context, data, at, peer=0):
    data = bytes.fromhex(data)
    context.mr.buffer[: len(data)] = data
    return context.qps[peer].write(context.mr, len(data), at=at).wait()


def get(context, length, at, peer=0):
    context.qps[peer].read(context.mr, length, offset=8, at=at).wait()
    return [context.mr.buffer[8 : 8 + length].hex()]


def echo(context, data):
    data, qp, inbox = bytes.fromhex(data), context.qps[0], context.pd.register(1 << 16)
    context.mr.buffer[: len(data)] = data
    answer = qp.receive(inbox, inbox.length)
    qp.send(context.mr, len(data)).wait()
    return [inbox.buffer[: answer.wait()].hex()]


def hold(context, tag, crowd=0):
    """Says what it holds, from when to when, and what it has found there. It leaves a mess.

    Those with the tags from 1 to `crowd` wait for one another.
    """
    began, mr, qp = time.monotonic_ns(), context.mr, context.qps[0]
    if tag <= crowd:
        Path(f"/tmp/holder-{tag}").touch()
        while len([*Path("/tmp").glob("holder-*")]) < crowd:
            time.sleep(0.2)
    was_clean = mr.buffer.tobytes() == bytes(32 << 10)
    mr.buffer[:] = tag.to_bytes(4, "little") * (mr.length // 4)
    answer = qp.receive(mr, 64, offset=64)
    qp.send(mr, 4)
    length = answer.wait()
    heard = [length, int.from_bytes(mr.buffer[64:68], "little")]
    # The store goes on trying to deliver this one's echo, and nobody polls for its completion.
    qp.send(mr, 8)
    report = {"id": qp.id, "number": qp.qp_num, "clean": was_clean, "heard": heard}
    return report | who(context) | {"began": began, "ended": time.monotonic_ns()}


def die_in_transfer(context):
    mr, qp = context.mr, context.qps[0]
    mr.buffer[:] = b"\xaa" * mr.length
    qp.write(mr, mr.length, at=1 << 19).wait()
    qp.receive(mr, mr.length)
    for _ in range(2):
        qp.send(mr, mr.length)
    for _ in range(30):
        qp.read(mr, mr.length, at=1 << 19)
    os.kill(os.getpid(), signal.SIGKILL)


def look(context):
    """What a handler that has done nothing finds, after late transfers have had time to land."""
    mr, qp = context.mr, context.qps[0]
    stray = qp._step(0.2)
    try:
        qp.receive(mr, mr.length).wait(0.2)
        stray = True
    except TimeoutError:
        pass
    return {"id": qp.id, "stray": stray, "clean": not any(mr.buffer.tobytes())} | who(context)


def misuse(context):
    """Each mistake's error."""
    mr, qp = context.mr, context.qps[0]
    mistakes = [
        lambda: qp.read(mr, 8, offset=mr.length - 7),
        lambda: qp.write(mr, 8, at=qp.remote.length - 7),
        lambda: qp.send(mr, -1),
        lambda: context.pd.register(0),
        lambda: context.pd.register(1 << 30),
        lambda: qp.read(mr, 8, remote=qp.remote._replace(rkey=qp.remote.rkey ^ 1)).wait(),
        lambda: [qp.receive(mr, 8) for _ in range(65)],
    ]
    errors = []
    for mistake in mistakes:
        try:
            mistake()
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
    return errors


def listen(context):
    context.qps[0].receive(context.mr, 8).wait()


def reuse(context):
    kept.append(context.qps[0])
    return next(filter(None, kept)).read(context.mr, 8).wait()


def stamp(context):
    now = time.monotonic_ns()
    context.qps[0].read(context.mr, 8).wait()
    return {"forked": forked[0], "entered": now, "read": time.monotonic_ns(), "pid": os.getpid()}


forked = [0]
os.register_at_fork(before=lambda: forked.__setitem__(0, time.monotonic_ns()))
