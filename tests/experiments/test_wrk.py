"""Only responses of 2xx are throughput."""

import itertools
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from offpath.lab import wrk
from offpath.targets import Local, Service


@contextmanager
def answering(statuses):
    """A server that takes these in turn. For None it closes the connection instead."""
    turns = itertools.cycle(statuses)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            if status := next(turns):
                self.wfile.write(f"HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n".encode())
            self.close_connection = not status

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        # wrk resets its connection when it stops.
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Service(f"http://127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()


@pytest.mark.parametrize("bad", [302, 404, 503, None])
def test_other_statuses_and_socket_errors_are_counted_apart(tmp_path, bad):
    with Local(tmp_path) as target, answering([200, 204, bad]) as service:
        sample = wrk.load(target, service, "/", 1, 0.5)
    assert sample["errors"] > 0
    assert sample["rps"] * sample["seconds"] == pytest.approx(2 * sample["errors"], abs=3)


def test_wrk_runs_no_lua_for_a_path_that_is_said_not_to_redirect(tmp_path):
    with Local(tmp_path) as target, answering([302]) as service:
        assert wrk.load(target, service, "/", 1, 0.2, may_redirect=False)["errors"] == 0
