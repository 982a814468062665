"""The metrics say what happened, exactly."""

import os
import signal
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from harness import eventually
from metrics import Page

FUNCTIONS = {"front": {"node": "a"}, "side": {"node": "a"}, "back": {"node": "b"}}


def scrape(app):
    return Page(app.status()["metrics"])


@pytest.mark.parametrize("gateway", ["ingress", "a"])
def test_requests_calls_and_bytes_are_counted_on_every_path(stage, up, gateway):
    app = up(
        stage.probes(FUNCTIONS, nodes=["a", "b"], gateway={"node": gateway, "max_body": 39_999})
    )
    for _ in range(7):
        assert app.request("/front/relay?side,back", "x" * 999).status == 200
    assert app.request("/front/raise").status == 502
    assert app.request("/front/echo", "x" * 40_000).status == 413
    assert app.request("/nowhere").status == 404
    assert app.request("/side/sleep?0.2").status == 200

    def calls():
        page, pairs = scrape(app), [("gateway", "front"), ("front", "side"), ("side", "back")]
        return [page.sum("call_duration_seconds_count", caller=a, function=b) for a, b in pairs]

    eventually(lambda: calls() == [8, 7, 7])
    app.assert_idle()
    page = scrape(app)
    front = {"route": "/front/*", "function": "front", "tenant": "default", "node": gateway}
    codes = [page.sum("http_requests_total", code=it, **front) for it in ("200", "502", "413")]
    assert (codes, page.sum("http_requests_total", code="404")) == ([7, 1, 1], 1)
    assert page.sum("call_errors_total") == page.sum("call_errors_total", function="front") == 1
    slept = {"route": "/side/*"}
    assert page.sum("http_request_duration_seconds_bucket", le="0.134217728", **slept) == 0
    assert page.sum("http_request_duration_seconds_bucket", le="+Inf", **slept) == 1
    assert page.sum("http_request_duration_seconds_sum", **slept) >= 0.2
    assert page.sum("fabric_sent_messages_total", node="a", peer="b") == 7
    assert page.sum("fabric_sent_bytes_total", node="a", peer="b") == 7 * 1000
    assert page.sum("fabric_credits", node="a", peer="b") > 0
    assert page.sum("pool_taken_buffers") == page.sum("pool_posted_buffers") > 0
    assert 0 < page.sum("busy_seconds_total", role="engine", side="host") < 60


def test_queues_and_restarts_show(stage, up):
    app = up(stage.probes(FUNCTIONS, nodes=["a", "b"]))
    pids = app.pids()
    os.kill(pids["back"], signal.SIGSTOP)
    with ExitStack() as clients:
        for _ in range(5):
            clients.enter_context(app.socket()).sendall(b"GET /back/echo HTTP/1.0\r\n\r\n")
        eventually(lambda: scrape(app).sum("function_open_requests", function="back") == 5)
        assert scrape(app).sum("http_connections") == 5
        os.kill(pids["back"], signal.SIGCONT)
    os.kill(pids["engine@b"], signal.SIGKILL)
    eventually(lambda: scrape(app).sum("fabric_disconnects_total", peer="b") == 2)
    eventually(lambda: scrape(app).sum("fabric_link_up") == 9)
    page = scrape(app)
    assert page.sum("process_restarts_total") == page.sum("process_restarts_total", node="b") == 1


def test_a_route_stays_text_and_a_silent_scraper_holds_up_nobody(stage, up):
    path = '/"},x=\\<script>'
    manifest = stage.probes({"one": {}})
    manifest["routes"] += [
        {"path": path, "function": "one", "methods": [method]} for method in ("GET", "POST")
    ]
    app = up(manifest)
    app.request(path)
    app.request(path, "body")
    address = urlsplit(app.status()["metrics"])
    with socket.create_connection((address.hostname, address.port)):
        assert scrape(app).sum("http_requests_total", route=path) == 2
