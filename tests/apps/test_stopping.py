"""Nothing is lost as an app starts or stops."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness import eventually

#: It prints each query, and answers once a file of that name is there.
WAITER = """\
import asyncio, os, sys, time
from offpath.function import Function, Response
time.sleep(float(sys.argv[1]))
function = Function()

async def handle(request):
    http = request.http()
    print("asked for", http.query)
    while not os.path.exists(http.query):
        await asyncio.sleep(0.01)
    return Response(b"done " + bytes(http.body))

function.serve(handle)
"""


def waiter(start_s=0, gateway=None, **function):
    return {
        "functions": {"f": {"command": ["python3", "-c", WAITER, str(start_s)], **function}},
        "routes": [{"path": "/", "function": "f", "deadline": "50s"}],
        "gateway": gateway or {},
    }


def refuses_connections(app):
    try:
        app.plain_socket().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("kind", ["plain", "tls", "workers"])
def test_a_stop_lets_open_requests_finish_and_refuses_new_connections(stage, up, kind):
    gateways = {"tls": {"tls": stage.tls()}, "workers": {"workers": {"min": 2, "max": 2}}}
    app = up(waiter(gateway=gateways.get(kind)))
    with ThreadPoolExecutor(8) as pool, closing(app.connect()) as idle, app.socket() as upload:
        idle.connect()
        upload.sendall(b"POST /?. HTTP/1.1\r\nHost: x\r\nContent-Length: 4\r\n\r\nab")
        asked = [pool.submit(app.request, "/?go") for _ in range(8)]
        eventually(lambda: app.log.count("asked for go\n") == 8)
        app.process.terminate()
        eventually(lambda: refuses_connections(app))
        (app.folder / "go").touch()
        for response in (it.result() for it in asked):
            assert (response.status, response.body) == (200, b"done ")
            assert response.getheader("Connection") == "close"
        upload.sendall(b"cd")
        assert upload.makefile("rb").read().endswith(b"done abcd")
        assert app.process.wait(20) == 0
    assert "unanswered" not in app.log


def test_a_request_that_waits_for_a_start_is_served_while_the_app_stops(up):
    app = up(waiter(start_s=0.5, scale={"min": 0}))
    with app.socket() as client:
        client.sendall(b"GET /?. HTTP/1.1\r\nHost: x\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        app.process.terminate()
        assert client.makefile("rb").read().startswith(b"HTTP/1.1 200")


def test_a_second_signal_stops_at_once_and_says_what_is_lost(up):
    app = up(waiter())
    with app.socket() as client:
        client.sendall(b"GET /?never HTTP/1.1\r\nHost: x\r\n\r\n")
        eventually(lambda: "asked for never" in app.log)
        app.process.terminate()
        eventually(lambda: "a second SIGINT or SIGTERM" in app.log)
        app.process.terminate()
        assert app.process.wait(20) == 0
    assert "stopping with requests unanswered: 1" in app.log


@pytest.mark.full
def test_a_start_may_take_as_long_as_its_route_waits(up):
    app, began = up(waiter(start_s=33, scale={"min": 0})), time.monotonic()
    with closing(app.connect(timeout=60)) as connection:
        connection.request("GET", "/?.")
        assert connection.getresponse().status == 200
    assert time.monotonic() - began > 33
    assert "not ready in time" not in app.log
