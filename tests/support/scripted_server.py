"""An HTTP server whose every answer, and how long that takes, a test has chosen."""

import itertools
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from offpath.targets import Service

#: In place of a delay: the request is never answered, and its connection stays open.
NEVER = None


def empty(status):
    return f"HTTP/1.1 {status} X\r\nContent-Length: 0\r\n\r\n".encode()


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """A driver resets its connections when it stops."""


@contextmanager
def answering(turns, seen=None):
    """Takes `turns` round and round. Each is a delay in seconds, and the bytes to send after it.

    It closes the connection after bytes that do not start as HTTP/1.1. `seen` gets each request's
    time, first line, headers and body.
    """
    turns, over = itertools.cycle(turns), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            delay, response = next(turns)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            if seen is not None:
                seen.append((time.monotonic(), self.requestline, self.headers.items(), body))
            over.wait(delay)
            self.wfile.write(response)
            self.close_connection = not response.startswith(b"HTTP/1.1")

        do_GET = do_HEAD = do_PUT = answer

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Service(f"http://127.0.0.1:{server.server_port}")
        finally:
            over.set()
            server.shutdown()
