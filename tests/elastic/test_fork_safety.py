"""A fork start gives a warm start's results, or becomes one and says why."""

import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from harness import App, eventually

pytestmark = pytest.mark.usefixtures("runc")

#: What a module does as it is imported, and what each request then gets.
COPIED = {
    "reader": ("file = open(__file__, 'rb', 0); file.read(2)", "file.read(5).decode()"),
    "log": ("log = open('/tmp/log', 'a'); null = open('/dev/null', 'w')", "log.write('x')"),
    "global": ("import numpy.random as r", "r.random()"),
    "seeded": (
        "import numpy.random as r; r.seed(1); g = r.default_rng(1)",
        "r.rand() + g.random()",
    ),
}
#: The same, and why it cannot be forked.
UNFIT = {
    "socket": ("import socket; db = socket.socketpair()", "a socket open"),
    "pipe": ("import os; ends = os.pipe()", "pipe:"),
    "sqlite": ("import sqlite3; db = sqlite3.connect('/tmp/db')", "/tmp/db open for writing"),
    "lock": ("import fcntl; fcntl.flock(f := open(__file__), fcntl.LOCK_SH)", "a lock on"),
    "memory": ("import mmap; shared = mmap.mmap(-1, 4096)", "writable memory"),
    "thread": ("import threading; threading.Timer(999, print).start()", "a second thread"),
    "generator": ("import numpy.random as r; g = r.default_rng()", "generator, PCG64"),
    "random": ("import random; g = random.Random()", "generator, Random"),
}
MODULE = """\
# start of the file
{setup}
import time
LOADED = time.monotonic_ns()

def main(*_):
    return [LOADED, {answer}]

if __name__ == "__main__":
    import json
    from offpath.function import Function, Response
    Function().serve(lambda _: Response(json.dumps(main())))
"""


@pytest.fixture(scope="module", params=["handler", "replica"])
def app(stage, request):
    folder, functions = Path(tempfile.mkdtemp(dir=stage.path)), {}
    env = {"PYTHONPATH": f"{stage.path}:{sysconfig.get_path('platlib')}"}
    for name, (setup, answer) in (COPIED | {k: (it[0], "0") for k, it in UNFIT.items()}).items():
        (folder / f"with_{name}.py").write_text(MODULE.format(setup=setup, answer=answer))
        own = {
            "command": [sys.executable, f"with_{name}.py"],
            "scale": {"min": 0, "keep_warm": "0s"},
        }
        own = {"handler": f"with_{name}.main"} if request.param == "handler" else own
        functions[name] = {"start": "fork", "directory": str(folder), "env": env, **own}
    routes = [{"path": f"/{it}", "function": it, "deadline": "20s"} for it in functions]
    with App(stage, {"functions": functions, "routes": routes}, as_nobody=False) as app:
        app.kind = request.param
        yield app


def from_two_children(app, name):
    def is_at_zero():
        [own] = [it for it in app.status()["elastic"] if it["name"] == name]
        return own["starting"] + own["serving"] + own["stopping"] == 0

    first = app.json(f"/{name}")
    if app.kind == "replica":
        eventually(is_at_zero)
    return zip(first, app.json(f"/{name}"), strict=True)


def fallback(app, name):
    said = (f"function {name} starts warm", f"handler with_{name}.main starts warm")
    return [line for line in app.log.splitlines() if any(it in line for it in said)]


@pytest.mark.parametrize("name", COPIED)
def test_each_child_gets_its_own_copy(app, name):
    loaded, answers = from_two_children(app, name)
    assert loaded[0] == loaded[1]
    assert not fallback(app, name)
    assert (answers[0] == answers[1]) == (name != "global")
    assert name != "reader" or answers[0] == "start"


@pytest.mark.parametrize("name", UNFIT)
def test_what_cannot_be_copied_starts_warm_and_says_why(app, name):
    loaded, _ = from_two_children(app, name)
    [line] = fallback(app, name)
    assert UNFIT[name][1] in line
    # A warm handler runs in INIT itself, and a warm replica loads the program again.
    assert (loaded[0] == loaded[1]) == (app.kind == "handler")
    assert "restarting" not in app.log
