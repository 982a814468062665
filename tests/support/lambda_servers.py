"""`offpath-lambda` as a user runs it, and a caller written from the documented wire format."""

import itertools
import json
import signal
import socket
import struct
import subprocess

import tomli_w

from harness import ROOT
from metrics import Page
from offpath import installation
from offpath.lab import lambdas

EXAMPLES = ROOT / "examples/lambda"
HEADER = struct.Struct("<2sBBIQQIHBB")
MAGIC, REQUEST, REPLY = "λ".encode(), 1, 2


def run(*arguments, **options):
    command = [lambdas.RUNTIME, *map(str, arguments)]
    environment = installation.environment()
    return subprocess.run(command, capture_output=True, env=environment, timeout=60, **options)


def source(file, body, prelude="LAMBDA_IDEMPOTENT;"):
    """Writes a lambda that calls its match data `data`."""
    file.write_text(
        f"#include <offpath_lambda.h>\n{prelude}\n"
        f"int {file.stem}(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *data) {{\n"
        f"(void)headers;\n{body}\nreturn RETURN_FORWARD;\n}}\n"
    )
    return str(file)


def write(folder, functions, **tables):
    file = folder / "app.toml"
    file.write_text(tomli_w.dumps({"functions": functions, **tables}))
    return file


class Daemon:
    def __init__(self, *arguments):
        command = [lambdas.RUNTIME, *map(str, arguments)]
        environment = installation.environment()
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)

    def __enter__(self):
        try:
            self.ready = self.event()
        except BaseException:
            with self.process:
                self.process.kill()
            raise
        self.address = self.ready["listen"]
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.terminate()
            try:
                assert self.process.wait(20) == 0
            finally:
                self.process.kill()

    def event(self):
        line = self.process.stdout.readline()
        assert line, f"it ended with {self.process.wait()}"
        return json.loads(line)


class Runtime(Daemon):
    def __init__(self, manifest, *flags, listen="127.0.0.1:0"):
        super().__init__("serve", manifest, f"--listen={listen}", "--metrics=127.0.0.1:0", *flags)

    def id(self, name):
        return self.ready["lambdas"][name]

    def swap(self):
        self.process.send_signal(signal.SIGHUP)
        return self.event()

    def page(self):
        return Page(f"http://{self.ready['metrics']}/metrics")

    def call(self, name, request=""):
        """The reply, or the complaint as text."""
        done = run("call", self.address, name, request)
        assert done.returncode == (1 if done.stderr else 0)
        return done.stderr.decode() or done.stdout


def connect(address):
    host, _, port = address.partition(":")
    connection = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    connection.settimeout(20)
    connection.connect((host, int(port)))
    return connection


class Caller:
    """Sends each request once, so a lost packet is a timeout."""

    def __init__(self, address):
        self.socket, self.serials, self.open = connect(address), itertools.count(1), {}

    def send(self, id_, request=b""):
        call = next(self.serials)
        self.open[call] = id_, request
        header = HEADER.pack(MAGIC, 1, REQUEST, id_, call, 0, len(request), 0, 0, 0)
        self.socket.send(header + request)

    def receive(self):
        """The ID and the request of a call, and its reply or the code of its failure."""
        packet = self.socket.recv(2048)
        _, _, kind, _, call, _, length, *_ = HEADER.unpack_from(packet)
        return *self.open.pop(call), packet[HEADER.size :] if kind == REPLY else length

    def drain(self):
        return [self.receive() for _ in range(len(self.open))]
