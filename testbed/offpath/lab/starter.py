"""Both ends of `offpath bench starts`: one program, so that both forks copy the same process.

Without arguments it is the function that gets started. With a count and the names of such
functions, it is the one that calls them and forks itself in turn.
"""

import json
import os
import random
import struct
import sys
import time

# The process that Swift's §5.3.3 forks has this loaded.
import numpy as np  # noqa: F401

# The benchmark imports this file before the native module is built, which `Function` loads.
from offpath import function as library

BARE = "bare"
#: Long enough for a replica to be drained and ended, and its container removed.
PAUSE_S = 0.25
ATTEMPTS = 20
_STAMPS = struct.Struct("qq")


def _bare_fork() -> dict[str, int]:
    """Until the child runs its first line."""
    reader, writer = os.pipe()
    began = time.monotonic_ns()
    if (child := os.fork()) == 0:
        ready = time.monotonic_ns()
        os.write(writer, _STAMPS.pack(ready, ready))
        os._exit(0)
    ready, _ = _STAMPS.unpack(os.read(reader, _STAMPS.size))
    os.waitpid(child, 0)
    os.close(reader)
    os.close(writer)
    return {"ready": ready - began, "request": ready - began}


def _wake(function: "library.Function", name: str) -> dict[str, int]:
    """From a call to a function at zero, until a replica has attached and until it has the call."""
    for _ in range(ATTEMPTS):
        payload = function.alloc()
        began = time.monotonic_ns()
        ready, request = _STAMPS.unpack(bytes(function.call(name, payload, 30).wait()))
        if ready > began:
            return {"ready": ready - began, "request": request - began}
        time.sleep(PAUSE_S)
    sys.exit(f"{name} does not scale to zero")


def _measure(function: "library.Function", repeats: int, series: list[str]) -> None:
    rows, order = [], random.Random(1)
    # The first round is a warm-up.
    for repeat in range(-1, repeats):
        for name in order.sample(series, len(series)):
            time.sleep(PAUSE_S)
            taken = _bare_fork() if name == BARE else _wake(function, name)
            rows += [{"series": name, "repeat": repeat, **taken}] * (repeat >= 0)
    print("starts:", json.dumps(rows), "end", flush=True)


def main() -> None:
    function = library.Function()
    ready = time.monotonic_ns()
    if sys.argv[1:]:
        _measure(function, int(sys.argv[1]), [BARE, *sys.argv[2:]])
        return
    while True:
        request = function.recv()
        request.reply(_STAMPS.pack(ready, time.monotonic_ns()))


if __name__ == "__main__":
    main()
