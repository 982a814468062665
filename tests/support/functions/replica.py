"""A function that tells which replica it is: `/NAME/ACTION?QUERY`."""

import asyncio
import json
import os
import signal
import sys
import time
from pathlib import Path

from offpath.function import CallError, Function, Response

#: Forks of one process have the same.
LOADED = time.monotonic_ns()
if "STUBBORN" in os.environ:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
function = Function()
ATTACHED = time.monotonic_ns()


def identity():
    spaces = {kind: str(Path(f"/proc/self/ns/{kind}").readlink()) for kind in ("mnt", "pid", "ipc")}
    return {"loaded": LOADED, "attached": ATTACHED, "host": os.uname().nodename, **spaces}


def attempt(action):
    try:
        return action()
    except OSError as error:
        return type(error).__name__


async def from_function(request):
    """A message is a file to make, slowly."""
    text = bytes(request.payload).decode()
    if request.wants_reply:
        return text
    await asyncio.sleep(0.5)
    return Path(text).touch()


async def handle(request):
    if request.caller != "gateway":
        return await from_function(request)
    http = request.http()
    match http.path.split("/")[2]:
        case "who":
            result = identity()
        case "sleep":
            await asyncio.sleep(float(http.query))
            result = [ATTACHED, bytes(http.body).decode()]
        case "gate":
            # It blocks the whole replica, until so many replicas are at the gate.
            folder, count = json.loads(http.body)
            Path(folder, str(ATTACHED)).touch()
            while len(list(Path(folder).iterdir())) < count and request.time_left:
                time.sleep(0.01)
            result = ATTACHED
        case "call" | "send" as verb:
            try:
                result = bytes(await getattr(function, verb)(*json.loads(http.body))).decode()
            except CallError as error:
                result = error.status.name
        case "write":
            result = attempt(lambda: Path(json.loads(http.body)).write_text("written"))
        case "read":
            result = attempt(Path(json.loads(http.body)).read_text)
        case "exit":
            sys.stdout.flush()
            os._exit(int(http.query))
    return Response(json.dumps(result))


function.serve(handle)
