"""Handlers in INIT, without RDMA. `test_handler_queue_pairs.py` has the rest."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness import App, eventually, is_running

pytestmark = pytest.mark.root

STARTS = ["process", "fork"]


def manifest(stage, functions, **settings):
    folder = str(stage.path / "functions")
    routes = [{"path": f"/{name}/*", "function": name} for name in functions]
    routes += [{"path": f"/brief/{it}/*", "function": it, "deadline": "1s"} for it in functions]
    common = {"handler": "handlers.main", "directory": folder}
    functions = {name: common | it for name, it in functions.items()}
    return {"functions": functions, "routes": routes, **settings}


@pytest.fixture(scope="module")
def app(stage, runc):
    (stage.path / "functions/broken.py").write_text("import absent_package\n")
    (stage.path / "functions/garbled.py").write_text("def main(:\n")
    faulty = {
        "no-module": "nowhere.main",
        "no-function": "handlers.absent",
        "not-callable": "handlers.kept",
        "broken": "broken.main",
        "garbled": "garbled.main",
    }
    functions = {it: {"start": it} for it in STARTS}
    functions |= {name: {"handler": it} for name, it in faulty.items()}
    functions["no-device"] = {"rdma": {"peers": ["7471"], "device": "absent0"}}
    tenants = {"default": {"direct_rdma": True}}
    with App(stage, manifest(stage, functions, tenants=tenants), as_nobody=False) as app:
        yield app


def ask(app, path, **arguments):
    response = app.request(path, json.dumps(arguments))
    return response.status, response.body.decode()


def test_a_handler_runs_in_init_unless_it_starts_by_fork(app):
    first, second = app.json("/process/who"), app.json("/process/who")
    assert (second["pid"], second["calls"]) == (first["pid"], first["calls"] + 1)
    first, second = app.json("/fork/who"), app.json("/fork/who")
    assert first["pid"] != second["pid"]
    assert (second["init"], second["calls"], second["start"]) == (first["init"], 1, "fork")


@pytest.mark.parametrize("start", STARTS)
def test_what_a_handler_returns_becomes_the_response(app, start):
    for expression, status, body, kind in [
        ("None", 200, b"", None),
        ("b'\\xff' * 30000", 200, b"\xff" * 30000, None),
        ("'é'", 200, "é".encode(), "text/plain; charset=utf-8"),
        ("{'a': [1]}", 200, b'{"a": [1]}', "application/json"),
        ("Response('gone', 410, {'Content-Type': 'a/b'})", 410, b"gone", "a/b"),
    ]:
        response = app.request(f"/{start}/give", json.dumps({"expression": expression}))
        assert (response.status, response.body) == (status, body)
        assert kind in (None, response.headers["Content-Type"])
    assert ask(app, f"/{start}/later") == (200, "later")


@pytest.mark.parametrize("start", STARTS)
def test_a_handler_that_fails_tells_its_caller_why_and_init_lives_on(app, start):
    before = app.json(f"/{start}/who")["init"]
    cases = [
        ("fail", {}, "raised ValueError: no such <thing> é"),
        ("leave", {}, "raised SystemExit: 3"),
        ("pairs", {}, "give it `rdma.peers`"),
        ("give", {"expression": "object()"}, "returned what cannot be sent: TypeError"),
        ("give", {"expression": "bytes(1 << 20)"}, "returned 1048576 bytes that cannot be sent"),
        ("give", {"expression": "Response(status=99)"}, "99 is not a final HTTP status"),
        ("give", {"expression": "Response(headers={'a': 'b\\r\\nc: d'})"}, "header is not valid"),
    ]
    if start == "fork":
        cases += [("crash", {}, "was ended by signal 11"), ("vanish", {}, "exited with status 0")]
    for action, arguments, reason in cases:
        status, text = ask(app, f"/{start}/{action}", **arguments)
        assert (status, text.startswith("the handler handlers.main ")) == (502, True), text
        assert reason in text
        assert "Traceback" not in text
    assert 'raise ValueError("no such' in app.log
    assert app.json(f"/{start}/who")["init"] == before
    app.assert_idle()


@pytest.mark.parametrize(
    ("start", "action"), [("process", "sleep"), ("process", "spin"), ("fork", "deaf")]
)
def test_a_handler_that_hangs_is_stopped_and_init_lives_on(app, start, action):
    before = app.json(f"/{start}/who")["init"]
    status, text = ask(app, f"/brief/{start}/{action}")
    assert status == 504
    # On a busy machine the gateway's own answer may come first.
    assert "was still running at its request's deadline" in text + app.log
    assert app.json(f"/{start}/who")["init"] == before


def test_what_a_child_has_started_ends_with_it(app):
    def sleepers():
        found = (it.parent for it in Path("/proc").glob("[0-9]*/cmdline") if is_sleeper(it))
        return [it for it in found if is_running(int(it.name))]

    def is_sleeper(file):
        with suppress(OSError):
            return file.read_bytes() == b"sleep\0" + name.encode() + b"\0"

    name = f"3600.{os.getpid()}"
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask, app, "/brief/fork/spawn", seconds=name)
        eventually(sleepers)
        assert answer.result()[0] == 504
    eventually(lambda: not sleepers())


def test_children_run_side_by_side_and_the_rest_wait(app):
    with ThreadPoolExecutor(100) as threads:
        answers = list(threads.map(lambda _: ask(app, "/fork/sleep", seconds=0.3), range(100)))
    assert set(answers) == {(200, "")}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("no-module", "nowhere.main is missing: there is no nowhere.py"),
        ("no-function", "is missing: handlers has no function `absent`"),
        ("not-callable", "is missing: handlers has no function `kept`"),
        ("broken", "cannot be imported: ModuleNotFoundError: No module named 'absent_package'"),
        ("garbled", "cannot be imported: SyntaxError"),
        ("no-device", "has no RDMA: .* no RDMA device"),
    ],
)
def test_a_handler_that_cannot_run_says_why_at_every_request(app, name, reason):
    before = app.pids()
    for _ in range(2):
        status, text = ask(app, f"/{name}/who")
        assert status == 502
        assert re.search(reason, text), text
    assert app.pids() == before


def test_a_function_calls_a_handler_with_bytes(stage, up):
    caller = """if True:
        from offpath.function import Function, Response
        function = Function()

        async def handle(request):
            return Response(await function.call("shout", request.http().body))

        function.serve(handle)
    """
    settings = manifest(stage, {"shout": {}})
    settings["functions"]["caller"] = {"command": ["python3", "-c", caller]}
    settings["routes"].append({"path": "/caller", "function": "caller"})
    app = up(settings)
    assert app.request("/caller", b"quiet").body == b"QUIET"
    assert app.request("/caller", b"raise").status == 502


@pytest.mark.full
def test_an_init_whose_handler_cannot_be_interrupted_is_replaced(app):
    assert ask(app, "/brief/process/deaf")[0] == 504
    eventually(lambda: "in deaf" in app.log)
    eventually(lambda: ask(app, "/process/who")[0] == 200)
