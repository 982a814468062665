"""Unmodified web services as functions, and bodies that are longer than a buffer."""

import hashlib
import json
import random
import re
import sysconfig
from contextlib import closing
from pathlib import Path

import pytest

from harness import App, descendants

MIB = 1 << 20
FLASK = ["python3", "-m", "flask", "--app", "on_flask", "run", "--port", "$PORT"]
KINDS = {
    "asgi": ({"asgi": "on_fastapi:app"}, {}),
    "wsgi": ({"wsgi": "on_flask:app"}, {"network": {"fabric": "tcp"}}),
    "http": ({"command": FLASK, "protocol": "http"}, {"gateway": {"node": "worker"}}),
    "elastic": ({"asgi": "on_fastapi:app", "start": "fork", "scale": {"min": 0, "max": 1}}, {}),
}
WHOLE = """\
from offpath.function import Function, Response
Function().serve(lambda request: Response(request.http().body[::-1]))
"""


@pytest.fixture(scope="module", params=KINDS)
def app(stage, request, runc):
    function, settings = KINDS[request.param]
    manifest = {
        "nodes": ["worker"],
        "functions": {"web": function | {"directory": str(stage.path / "functions")}},
        "routes": [{"path": "/*", "function": "web"}],
        **settings,
    }
    packages = {"PYTHONPATH": f"{stage.path}:{sysconfig.get_path('purelib')}"}
    with App(stage, manifest, as_nobody=False, env=packages) as app:
        yield app


def peak_mib(app):
    texts = [Path(f"/proc/{it}/status").read_text() for it in descendants(app.process.pid)]
    return sum(int(re.search(r"RssAnon:\s*(\d+)", it)[1]) for it in texts) / 1024


def test_paths_queries_statuses_and_cookies_pass(app):
    response = app.request("/items/caf%C3%A9?count=3")
    assert (response.status, json.loads(response.body)) == (201, {"name": "café", "count": 3})
    assert [it[:3] for it in response.headers.get_all("Set-Cookie")] == ["a=1", "b=1"]
    assert app.request("/nowhere").status == 404
    assert app.request("/items/a?count=1", method="DELETE").status == 405
    broken = app.request("/broken")
    assert broken.status == 500
    assert b"secret" not in broken.body


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_of_any_length_arrives_whole(app, is_chunked):
    with closing(app.connect()) as connection:
        for size in (0, 1, 32_000, 32_768, 33_000, 65_536, 3 * MIB + 1):
            body = random.Random(size).randbytes(size)
            connection.request("POST", "/digest", iter([body]) if is_chunked else body)
            assert json.load(connection.getresponse()) == hashlib.sha256(body).hexdigest()
    app.assert_idle()


@pytest.mark.parametrize("mib", [48, pytest.param(1024, marks=pytest.mark.full)])
def test_memory_stays_flat_while_a_long_body_streams_each_way(app, mib):
    app.request("/zeros?mib=2")
    before, seen, expected = peak_mib(app), [], hashlib.sha256()

    def pieces():
        for count in range(mib):
            expected.update(piece := bytes([count % 256]) * MIB)
            seen.append(peak_mib(app) if count % 8 == 7 else 0)
            yield piece

    with closing(app.connect()) as connection:
        connection.request("POST", "/digest", pieces(), {"Content-Length": mib * MIB})
        assert json.load(connection.getresponse()) == expected.hexdigest()
        connection.request("GET", f"/zeros?mib={mib}")
        response, length = connection.getresponse(), 0
        while piece := response.read(8 * MIB):
            length += piece.count(0)
            seen.append(peak_mib(app))
    assert length == mib * MIB
    assert max(seen) - before < 16


def test_an_event_arrives_before_the_next_is_sent(app):
    with closing(app.connect()) as connection:
        connection.request("GET", "/events")
        response = connection.getresponse()
        assert response.read(13) == b"data: first\n\n"
        app.request("/tell")
        assert response.read() == b"data: second\n\n"


@pytest.mark.parametrize(
    "start",
    [
        b"POST /digest HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n" + bytes(MIB),
        b"GET /zeros?mib=1000 HTTP/1.1\r\nHost: a\r\n\r\n",
    ],
    ids=["upload", "download"],
)
def test_a_client_that_goes_away_leaks_no_buffer(app, start):
    for _ in range(3):
        with app.socket() as client:
            client.sendall(start)
            assert start.startswith(b"POST") or client.recv(100).startswith(b"HTTP/1.1 200")
    app.assert_idle()
    assert app.request("/items/a?count=1").status == 201


def test_a_websocket_is_refused_by_name(app):
    headers = {"Connection": "Upgrade", "Upgrade": "websocket"}
    response = app.request("/items/a?count=1", headers=headers)
    assert response.status == 501
    assert b"WebSocket" in response.body


def test_a_plain_function_gets_a_long_body_whole_up_to_the_limit(up):
    function = {"command": ["python3", "-c", WHOLE]}
    routes = [{"path": "/", "function": "f"}]
    app = up({"gateway": {"max_body": "2MiB"}, "functions": {"f": function}, "routes": routes})
    body = random.Random(1).randbytes(2 * MIB)
    assert app.request("/", body).body == body[::-1]
    refused = app.request("/", headers={"Content-Length": 2 * MIB + 1}, method="POST")
    assert refused.status == 413
    assert b"max_body" in refused.body
    app.assert_idle()
