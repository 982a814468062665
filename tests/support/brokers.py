"""hetero-socket's brokers for tests, and Python programs that run under them."""

import fcntl
import json
import os
import secrets
import socket
import subprocess
import sys
import uuid
from contextlib import ExitStack

from harness import eventually
from offpath import installation

MIB = 1 << 20
#: Round trips: to see that a connection stays on the kernel, and to wait for it not to.
ENOUGH, PATIENT = 2000, 200_000
PROGRAM = installation.binaries() / "offpath-socket"
#: Evaluates each line of its input, and prints the value or the name of the exception.
INTERPRETER = """
import os, select, socket, sys

def listen():
    return socket.create_server(("127.0.0.1", 0), backlog=4096)

def dial(port, source=0):
    return socket.create_connection(("127.0.0.1", port), source_address=("127.0.0.1", source))

def take(connection, size):
    return connection.recv(size, socket.MSG_WAITALL)

def fill(connection):
    sent = 0
    try:
        while True:
            sent += connection.send(bytes(1 << 20), socket.MSG_DONTWAIT)
    except BlockingIOError:
        return sent

def wait(connection):
    (poller := select.poll()).register(connection, select.POLLIN)
    return poller.poll()

def by_kernel(connection):
    info = connection.getsockopt(socket.SOL_TCP, socket.TCP_INFO, 208)
    return info[128:136] + info[200:]

def lead(connection, rounds):
    "Has bytes echoed until the kernel has no part in that. Returns whether it came to that."
    for _ in range(rounds):
        before = by_kernel(connection)
        connection.send(b"."), wait(connection), connection.recv(1)
        if is_fast := by_kernel(connection) == before:
            break
    connection.send(b"!"), connection.recv(1)
    return is_fast

def follow(connection):
    while wait(connection) and connection.send(byte := connection.recv(1)):
        if byte == b"!":
            return True

for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except Exception as error:
        print(type(error).__name__, flush=True)
"""


def start(cleanup, command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = cleanup.enter_context(subprocess.Popen(command, **pipes, **options))
    cleanup.callback(process.kill)
    return process


class Program:
    def __init__(self, cleanup, prefix=(), **options):
        self.process = start(cleanup, [*prefix, sys.executable, "-Sc", INTERPRETER], **options)

    def begin(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def result(self):
        return self.process.stdout.readline().strip()

    def __call__(self, expression):
        self.begin(expression)
        return self.result()

    def listen(self):
        """Gives the port of its new `listener`."""
        return int(self("(listener := listen()).getsockname()[1]"))

    def connect_to(self, server, port=None, is_fast=True):
        """Gives each an end named `it`, and uses it for long enough to show whether it is fast."""
        assert self(f"bool(it := dial({port or server.listen()}))") == "True"
        assert server("bool(it := listener.accept()[0])") == "True"
        self.warm_up(server, is_fast)

    def warm_up(self, peer, is_fast=True):
        peer.begin("follow(it)")
        assert self(f"lead(it, {PATIENT if is_fast else ENOUGH})") == str(is_fast)
        assert peer.result() == "True"

    def kill(self):
        self.process.kill()
        self.process.wait()


class Broker(ExitStack):
    def __init__(self, *options, address=None):
        super().__init__()
        self.address = str(address or f"@offpath-test-{uuid.uuid4()}")
        self.prefix = [PROGRAM, "exec", "--broker", self.address, "--"]
        command = [PROGRAM, "broker", "--listen", self.address, *map(str, options)]
        self.process = start(self, command, stderr=subprocess.STDOUT)
        for line in self.process.stdout:
            if line.startswith("ready"):
                return
        self.close()
        raise AssertionError("the broker did not start")

    def status(self):
        return json.loads(subprocess.check_output([PROGRAM, "status", "--broker", self.address]))

    def program(self, prefix=(), **options):
        return Program(self, [*prefix, *self.prefix], **options)

    def carries(self, one, other):
        """How many of the ten bytes of a talk go through shared memory."""
        before = self.status()["bytes"]
        talk(one, other)
        return self.status()["bytes"] - before

    def connection(self, is_fast=True):
        client, server = self.program(), self.program()
        client.connect_to(server, is_fast=is_fast)
        return client, server

    def kill(self):
        self.process.kill()
        self.process.wait()


class Pair(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self.window, self.key = folder, self.new_window(), secrets.token_hex(32)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._link = f"127.0.0.1:{free.getsockname()[1]}"

    def new_window(self):
        """Memory that stands in for a devdax device."""
        memory = os.memfd_create("window", os.MFD_ALLOW_SEALING)
        self.callback(os.close, memory)
        os.ftruncate(memory, 8 * MIB)
        fcntl.fcntl(memory, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        return f"/proc/{os.getpid()}/fd/{memory}"

    def broker(self, side, window=None, key=None, more=(), stall="1h"):
        file = self._folder / f"{side}.key"
        file.write_text(f"\ufeff{(key or self.key).upper()}\r\n")
        options = ["--side", side, "--window", window or self.window, "--link", self._link]
        options += ["--stall", stall]
        address = self._folder / side
        return self.enter_context(Broker(*options, "--key-file", file, *more, address=address))

    def both(self, stall="1h"):
        brokers = {side: self.broker(side, stall=stall) for side in ("dpu", "host")}
        eventually(lambda: brokers["dpu"].status()["partner"])
        return brokers


def talk(one, other):
    """Sends ten bytes in all."""
    for sender, receiver in ((one, other), (other, one)):
        assert sender("it.send(b'hello')") == "5"
        assert receiver("take(it, 5)") == "b'hello'"
