"""An HTTP server on the port given: a POST gets its body reversed, and a GET the file it names."""

import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _begin(self, size: int) -> None:
        self.send_response_only(200)
        self.send_header("Content-Length", str(size))
        self.end_headers()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self._begin(len(body))
        self.wfile.write(body[::-1])

    def do_GET(self) -> None:
        file = Path(Path(self.path).name)
        self._begin(file.stat().st_size)
        with file.open("rb") as content:
            self.connection.sendfile(content)


if __name__ == "__main__":
    ThreadingTCPServer.request_queue_size = 128
    ThreadingTCPServer.allow_reuse_address = True
    ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
