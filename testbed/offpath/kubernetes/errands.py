"""Runs on an inventory's machines, for `deployed`. It may use only Python 3.10's own library.

Usage: errands.py call SOCKET METHOD PATH BODY [IP PORT]
       errands.py registry IP PORT FOLDER
       errands.py signpost PORT URL
"""

import http.client
import json
import socket
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TIME_LIMIT_S = 120


def _ask(proxy: str, method: str, path: str, body: str) -> str:
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(proxy)
    connection.request(method, path, body or None, {"Content-Type": "application/json"})
    response = connection.getresponse()
    text = response.read().decode()
    if response.status >= 300:
        sys.exit(f"the API server refused {method} {path}: {text}")
    return text


def call(proxy: str, method: str, path: str, body: str, ip: str = "", port: str = "") -> None:
    """Prints the answer or, given an address, the seconds until somebody connects to that."""
    if not ip:
        print(_ask(proxy, method, path, body))
        return
    with socket.create_server((ip, int(port))) as clock:
        clock.settimeout(TIME_LIMIT_S)
        began = time.monotonic()
        _ask(proxy, method, path, body)
        try:
            clock.accept()[0].close()
            print(time.monotonic() - began)
        except TimeoutError:
            print("inf")


def registry(ip: str, port: str, folder: str) -> None:
    """Serves pulls of the images in `folder`, whose `images.json` has an entry for each path."""
    entries = json.loads(Path(folder, "images.json").read_text())

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> Path | None:
            if not (entry := entries.get(self.path.partition("?")[0])):
                self.send_error(404)
                return None
            self.send_response(200)
            self.send_header("Content-Type", entry["mediaType"])
            self.send_header("Content-Length", entry["size"])
            self.send_header("Docker-Content-Digest", entry["digest"])
            self.end_headers()
            return Path(folder, entry["digest"])

        def do_GET(self) -> None:
            if file := self.do_HEAD():
                with file.open("rb") as content:
                    self.connection.sendfile(content)

    ThreadingHTTPServer((ip, int(port)), Handler).serve_forever()


def signpost(port: str, url: str) -> None:
    """containerd pulls over plain HTTP only from localhost, but follows a redirection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(307)
            self.send_header("Location", url + self.path)
            self.end_headers()

        def do_HEAD(self) -> None:
            self.do_GET()

        def handle(self) -> None:
            if self.connection.recv(1, socket.MSG_PEEK).isalpha():
                super().handle()
            else:
                # It tries TLS first, and gives that up once it is answered in HTTP.
                self.connection.recv(1 << 16)
                self.connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")

    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
