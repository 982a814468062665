"""The gateway on real sockets, plain and under TLS. The parser has its own tests, in Rust."""

import http.client
import os
import signal
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from harness import App, eventually

BUFFER = 8 << 20


@pytest.fixture(scope="module", params=["plain", "tls"])
def app(stage, request):
    manifest = stage.probes(
        {"f": {}},
        gateway={"client_timeout": "700ms", "idle_timeout": "1500ms"},
        tenants={"default": {"buffers": 16, "buffer_size": BUFFER}},
    )
    if request.param == "tls":
        manifest["gateway"]["tls"] = stage.tls()
    manifest["functions"]["echo"] = {"command": ["offpath-echo"]}
    manifest["routes"] += [
        {"path": "/echo", "function": "echo", "methods": ["get", "post"]},
        {"path": "/hurried/*", "function": "f", "deadline": "100ms"},
    ]
    with App(stage, manifest) as app:
        yield app


class Wire:
    def __init__(self, app):
        self.socket = app.socket()
        self.stream = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()

    def send(self, text):
        self.socket.sendall(text.replace("\n", "\r\n").encode())
        return self

    def read(self, has_body=True):
        status = int(self.stream.readline().split()[1])
        headers = http.client.parse_headers(self.stream)
        body = self.stream.read(int(headers.get("Content-Length", 0)) if has_body else 0)
        return SimpleNamespace(status=status, headers=headers, body=body)

    def is_closed(self):
        return self.stream.read() == b""


@pytest.fixture
def wire(app):
    with Wire(app) as wire:
        yield wire
    app.assert_idle()


def get(path, method="GET"):
    return f"{method} {path} HTTP/1.1\nHost: test\n\n"


def post(*headers):
    return "\n".join(["POST /echo HTTP/1.1", "Host: test", *headers, "", ""])


def test_a_connection_is_kept_until_the_client_says_close(wire):
    for text in ("one", "two"):
        response = wire.send(get(f"/echo?{text}")).read()
        assert (response.status, response.body) == (200, text.encode())
        assert response.headers["Date"].endswith(" GMT")
    assert wire.send(post("Connection: close")).read().headers["Connection"] == "close"
    assert wire.is_closed()


def test_requests_in_one_write_are_answered_in_order(wire):
    wire.send(
        get("/f/sleep?0.2") + get("/nowhere") + "".join(get(f"/echo?{n}") for n in range(200))
    )
    assert wire.read().body == b"slept 0.2"
    assert wire.read().status == 404
    assert [int(wire.read().body) for _ in range(200)] == list(range(200))


def test_a_client_that_has_finished_sending_is_still_answered(wire):
    wire.send(get("/f/sleep?0.1") + get("/echo?last"))
    # A TLS socket's own method would stop decrypting too.
    socket.socket.shutdown(wire.socket, socket.SHUT_WR)
    assert [wire.read().body, wire.read().body] == [b"slept 0.1", b"last"]
    assert wire.is_closed()


def test_a_chunked_body_arrives_whole(wire):
    wire.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    wire.send(post("Transfer-Encoding: chunked"))
    for piece in ("3\nabc", "\n4;x=y\nde", "fg\n", "0\nTrailer: 1\n", "\n" + get("/echo?next")):
        time.sleep(0.02)
        wire.send(piece)
    assert [wire.read().body, wire.read().body] == [b"abcdefg", b"next"]


def test_head_has_the_length_but_no_body(wire):
    wire.send(get("/echo?12345", "HEAD") + get("/nowhere", "HEAD") + get("/echo?next"))
    assert wire.read(has_body=False).headers["Content-Length"] == "5"
    assert wire.read(has_body=False).status == 404
    assert wire.read().body == b"next"


def test_continue_is_sent_only_for_a_body_that_will_be_taken(wire):
    assert wire.send(post("Expect: 100-continue", "Content-Length: 2")).read().status == 100
    assert wire.send("hi").read().body == b"hi"
    assert wire.send(post("Expect: 100-continue", f"Content-Length: {BUFFER}")).read().status == 413


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (post("Content-Length: 1", "Content-Length: 2") + "ab", 400),
        (post("Content-Length: 5", "Transfer-Encoding: chunked") + "0\n\n", 400),
        (post(f"Content-Length: {BUFFER}") + "x" * BUFFER, 413),
        # The request behind it is no chunk, so it must not come in the read that fills the buffer.
        (post("Transfer-Encoding: chunked") + ("10000\n" + "x" * 0x10000 + "\n") * 136, 413),
        (post("Large: " + "x" * 100_000), 431),
    ],
    ids=["two lengths", "length and chunks", "long body", "many chunks", "long header"],
)
def test_a_refusal_reaches_the_client_before_the_close(wire, text, status):
    response = wire.send(text + get("/echo?smuggled")).read()
    assert (response.status, response.headers["Connection"]) == (status, "close")
    assert wire.is_closed()


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/echo/more", 404),
        ("PUT", "/echo", 405),
        ("GET", "/f/raise", 502),
        ("GET", "/f/raw", 502),
        ("GET", "/hurried/sleep?0.4", 504),
    ],
)
def test_after_an_error_the_connection_goes_on(wire, method, path, status):
    response = wire.send(get(path, method)).read()
    assert response.status == status
    assert response.headers["Allow"] == ("GET, HEAD, POST" if status == 405 else None)
    # A reply that comes after its deadline must not pass for this one.
    assert wire.send(get("/f/sleep?0.5")).read().body == b"slept 0.5"


def test_a_large_body_comes_back_intact(app):
    body = os.urandom(BUFFER - 200)
    assert app.request("/echo", body).body == body


def test_headers_reach_the_function(wire):
    wire.send("GET /f/header?x-tag HTTP/1.1\nHost: test\nX-Tag: one\nx-tag: two\n\n")
    assert wire.read().body == b'["one", "two"]'


FORGED = {"X-Forwarded-For": "10.0.0.1", "X_Real_IP": "10.0.0.1", "Forwarded": "for=10.0.0.1"}


def test_a_function_is_told_the_client_s_address_and_no_other(app):
    with app.socket() as client:
        own = client.getsockname()[0]
    told = [app.request(f"/f/header?{it}", None, FORGED).body.decode() for it in FORGED]
    assert told == [f'["{own}"]', "null", "null"]


def test_a_proxy_is_believed(stage, up):
    app = up(stage.probes({"f": {}}, gateway={"proxies": ["127.0.0.1"]}))
    told = app.request("/f/header?x-forwarded-for", None, FORGED).body
    assert told == b'["10.0.0.1", "127.0.0.1"]'


def test_an_exhausted_pool_gives_503_and_then_recovers(app):
    function = app.pids()["echo"]
    with ExitStack() as stack, ThreadPoolExecutor(40) as readers:
        os.kill(function, signal.SIGSTOP)
        stack.callback(os.kill, function, signal.SIGCONT)
        wires = [stack.enter_context(Wire(app)).send(get(f"/echo?{n}")) for n in range(40)]
        # Which requests find no buffer depends on how the gateway batches them.
        pending = [readers.submit(wire.read) for wire in wires]
        refused = next(as_completed(pending)).result()
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert b"no free buffer" in refused.body or b"in flight" in refused.body
        os.kill(function, signal.SIGCONT)
        responses = [it.result() for it in pending]
    assert set(Counter(response.status for response in responses)) == {200, 503}
    assert all(it.body == str(n).encode() for n, it in enumerate(responses) if it.status == 200)
    app.assert_idle()


def test_stalled_clients_hold_no_buffers_and_time_out(app):
    with ExitStack() as stack:
        texts = ["GET /echo HT", post("Content-Length: 9") + "half"] * 20
        stalled = [stack.enter_context(Wire(app)).send(text) for text in texts]
        silent = stack.enter_context(Wire(app))
        assert app.request("/echo?meanwhile").body == b"meanwhile"
        assert app.request("/nowhere").status == 404
        eventually(lambda: set(app.in_use()) == {0}, seconds=0.5)
        for wire in stalled:
            assert wire.read().status == 408
            assert wire.is_closed()
        assert silent.is_closed()


def test_a_head_that_drips_still_times_out(wire):
    wire.send("GET /echo HTTP/1.1\n")
    for _ in range(10):
        time.sleep(0.1)
        wire.send("A: b\n")
    assert wire.send("Host: test\n\n").read().status == 408


def test_a_client_that_stops_reading_holds_no_buffer_and_is_dropped(app, wire):
    wire.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    size = BUFFER - 100
    assert wire.send(get(f"/f/zeros?{size}")).read(has_body=False).status == 200
    eventually(lambda: set(app.in_use()) == {0}, seconds=0.5)
    time.sleep(2)
    assert len(wire.stream.read()) < size


def test_an_idle_connection_is_closed(wire):
    assert wire.send(get("/echo")).read().status == 200
    assert wire.is_closed()
