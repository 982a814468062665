"""The C ABI and the Python binding, and the example in each language."""

import ctypes
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import ROOT, App, eventually
from offpath import installation
from offpath.function import Status


@pytest.fixture(scope="module")
def app(stage):
    functions = {
        "front": {"node": "a", "env": {"Greeting": "$HOME 'a' b"}},
        "side": {"node": "a"},
        "back": {"node": "b"},
    }
    with App(stage, stage.probes(functions, nodes=["a", "b"])) as app:
        yield app
        app.assert_idle()


@pytest.mark.parametrize("language", ["rust", "c", "python"])
def test_the_example_counts_words(stage, up, language):
    app = up(stage.example(language))
    for text in ["", "one", " a  b\r\nc\n", "several words\nin a line\n" * 1000]:
        assert int(app.request("/count", text).body) == len(text.split())
    app.assert_idle()


def test_the_echo_example(stage, up):
    app = up(stage.example("echo"))
    assert app.request("/echo?a=1&b=%20").body == b"a=1&b=%20"
    assert app.request("/echo?ignored", bytes(range(256))).body == bytes(range(256))
    assert app.request("/echo", b"").body == b""


@pytest.mark.parametrize("action", ["call", "join"])
def test_fan_out_and_join_keep_their_order(app, action):
    calls = [[["side", "back"][n % 2], f";{n}"] for n in range(300)]
    assert app.json(f"/front/{action}", calls) == [str(n) for n in range(300)]


def test_a_call_ends_at_its_timeout_or_the_inherited_deadline(app):
    calls = [["back", ";stall", 0.05], ["back", ";ok"], ["back", "side;time left", 3600]]
    late, prompt, left = app.json("/front/call", calls)
    assert (late, prompt) == ("DEADLINE", "ok")
    assert 1 <= int(left) <= 5


def test_a_message_is_delivered_and_acknowledged(app):
    assert app.json("/front/send", ["side", "note"]) == ""
    assert eventually(lambda: app.json("/side/messages")) == [["front", "note"]]


def test_an_async_handler_has_many_requests_in_flight(app):
    # One after another, all but five would miss the deadline.
    with ThreadPoolExecutor(30) as pool:
        assert set(pool.map(lambda _: app.request("/front/sleep?1").status, range(30))) == {200}


def test_a_forked_child_must_attach_again_and_leaves_its_parent_alone(app):
    pids = app.pids()
    assert app.json("/front/fork?back") == ["DETACHED child", "parent's", 5]
    # By answering this, the engine has also seen the child leave, and sends it no request.
    assert app.pids() == pids
    assert app.request("/front/relay?side,back", "parent").body == b"parent"


def test_misuse_raises_instead_of_corrupting(app):
    expected = ["TOO_LARGE", "UNKNOWN_FUNCTION", "TypeError", "RuntimeError", *["ValueError"] * 2]
    assert app.json("/front/misuse") == ["xbc", *expected]


def test_variables_reach_the_function_as_written(app):
    assert app.json("/front/environment")["Greeting"] == "$HOME 'a' b"


def test_outside_a_deployment_the_error_says_what_to_do():
    code = "from offpath.function import Function; Function()"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "start it with `offpath up`" in done.stderr


def test_header_library_and_binding_agree():
    header = (ROOT / "stack/ffi/include/offpath.h").read_text()
    declared = set(re.findall(r"^\w[\w ]*[ *](offpath_\w+)\(", header, re.MULTILINE))
    assert "offpath_attach" in declared
    library = ctypes.CDLL(installation.binaries() / "liboffpath.so")
    library.offpath_strerror.restype = ctypes.c_char_p
    assert all(hasattr(library, name) for name in declared)
    statuses = {name: int(code) for name, code in re.findall(r"OFFPATH_(\w+) = (\d+)", header)}
    assert statuses == {"OK": 0, **{status.name: status for status in Status}}
    texts = [library.offpath_strerror(code) for code in range(1, len(Status) + 2)]
    assert texts.index(b"unknown status") == len(Status)
