"""How long a Python function that has been scaled to zero takes to start."""

import json
import time
from collections.abc import Sequence

from offpath.lab import starter
from offpath.lab.starter import BARE, PAUSE_S
from offpath.results.samples import Samples
from offpath.targets import Target

__all__ = ["BARE", "measure"]

# By its path, so that it loads nothing of the testbed.
_COMMAND = ["python3", "-P", starter.__file__]


def measure(target: Target, modes: Sequence[str], repeats: int) -> Samples:
    """Nanoseconds until `ready` and until the `request` is read, by start mode and for `BARE`."""
    scale = {"min": 0, "keep_warm": "0s"}
    functions = {it: {"command": _COMMAND, "start": it, "scale": scale} for it in modes}
    caller = {"command": [*_COMMAND, str(repeats), *modes]}
    target.deploy("starts", {"functions": {**functions, "caller": caller}})
    # Looking for the output would take a core from what is measured.
    time.sleep((repeats + 1) * (len(modes) + 1) * PAUSE_S)
    rows = json.loads(target.await_output("starts", r"starts: (.*) end"))
    target.stop("starts")
    return Samples(rows)
