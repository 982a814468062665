"""A host and a DPU that run hetero-netns, and pods on a switch: all of them network namespaces."""

import ctypes
import errno
import itertools
import json
import os
import secrets
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import eventually
from hosts import DIE_WITH_US, Network
from offpath import installation

LIBC = ctypes.CDLL(None)
CLONE_NEWNET, SO_ORIGINAL_DST = 0x40000000, 80
LINK = "10.2.0.2:7479"
METRICS = "127.0.0.1:9100"
INBOUND, OUTBOUND, PROXY_UID = 15006, 15001, 1337
INTERCEPT = f"inbound={INBOUND},outbound={OUTBOUND},uid={PROXY_UID}"
TIME_LIMIT_S = 10
TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM


def program():
    found = installation.which("offpath-netns")
    assert found, "offpath-netns is not built; run ci/setup"
    return found


def netns(*arguments, env=None, **options):
    command = [program(), *map(str, arguments)]
    env = installation.environment() | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=env, **options)


def original_destination(connection):
    if connection.family == socket.AF_INET6:
        packed = connection.getsockopt(socket.IPPROTO_IPV6, SO_ORIGINAL_DST, 28)
        port, address = struct.unpack_from("!2xH4x16s", packed)
        return socket.inet_ntop(socket.AF_INET6, address), port
    packed = connection.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
    port, address = struct.unpack_from("!2xH4s", packed)
    return socket.inet_ntoa(address), port


def assert_talk(one, other):
    for sender, receiver in ((one, other), (other, one)):
        word = secrets.token_bytes(8)
        sender.sendall(word)
        assert receiver.recv(100) == word


def assert_taken(space, *arguments, **options):
    with pytest.raises(OSError, match=os.strerror(errno.EADDRINUSE)):
        space.serve(*arguments, **options)


def assert_refused(space, *arguments):
    with pytest.raises(ConnectionRefusedError):
        space.connect(*arguments)


class Space(Network):
    """The test itself holds its sockets, which close with it."""

    def __init__(self, cleanup, address=None):
        self._cleanup = cleanup.enter_context(ExitStack())
        super().__init__(self._cleanup)
        self.address, self.path = address, Path(f"/proc/{self.pid}/ns/net")

    def add_ipv6(self):
        self.address6 = f"fd42::{self.address.rpartition('.')[2]}"
        self.ip(f"address add {self.address6}/64 dev eth0 nodad")
        return self

    def end(self):
        self._cleanup.close()

    def call(self, function, uid=0):
        def visit():
            with self.path.open() as namespace:
                assert LIBC.setns(namespace.fileno(), CLONE_NEWNET) == 0
            LIBC.setfsuid(uid)
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(visit).result()

    def run(self, *command):
        environment = installation.environment()
        return subprocess.check_output([*self.enter, *command], text=True, env=environment)

    def start(self, *command, **options):
        command = [*DIE_WITH_US, *self.enter, *map(str, command)]
        process = subprocess.Popen(command, env=installation.environment(), **options)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def socket(self, kind=TCP, host="", uid=0):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        made = self._cleanup.enter_context(self.call(lambda: socket.socket(family, kind), uid))
        made.settimeout(TIME_LIMIT_S)
        return made

    def serve(self, port, host="0.0.0.0", kind=TCP):
        server = self.socket(kind, host)
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == TCP)
        server.bind((host, port))
        if kind == TCP:
            server.listen()
        return server

    def connect(self, host, port, kind=TCP, uid=0):
        client = self.socket(kind, host, uid)
        client.connect((host, port))
        return client

    def accept(self, server):
        connection = self._cleanup.enter_context(server.accept()[0])
        connection.settimeout(TIME_LIMIT_S)
        return connection

    def settings(self):
        """Its devices, addresses, routes, rules and sysctls."""
        script = """
            ip -o link | cut -d: -f2; ip -4 -o address; ip -4 route show table all
            ip -6 route show table all | grep -v 'eth0'; ip -4 rule; ip -6 rule; nft list ruleset
            cd /proc/sys/net
            grep -r . ipv4/conf ipv4/ip_* mptcp/enabled netfilter/*liberal
        """
        return self.run("sh", "-c", script)


class Node(Space):
    def __init__(self, cleanup, side, folder):
        super().__init__(cleanup)
        self.side, self.state, self.log = side, folder / side, folder / f"{side}.log"
        self.key, self.daemon = folder / "key", None

    def start_daemon(self, *options, path=None):
        """It looks for programs in `path` first."""
        search = ":".join(filter(None, [path and str(path), installation.search_path()]))
        with self.log.open("a") as log:
            self.daemon = self.start(
                *("env", f"PATH={search}"),
                *(program(), "daemon", "--side", self.side, "--link", LINK, "--metrics", METRICS),
                *("--key-file", self.key, "--state-dir", self.state, *options),
                stderr=log,
            )
        assert self.ask("status", "--wait", TIME_LIMIT_S).returncode == 0, self.log.read_text()

    def kill_daemon(self):
        self.daemon.kill()
        self.daemon.wait()

    def ask(self, *arguments):
        return netns(*arguments, "--state-dir", self.state)

    def do(self, *arguments):
        done = self.ask(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def status(self):
        return json.loads(self.do("status", "--json"))

    def pairs(self):
        return {it["pair"]: it for it in self.status()["pairs"]}

    def await_state(self, pair, state):
        eventually(lambda: self.pairs()[pair]["state"] == state)


class Pod:
    """Two halves, which have not been handed to the daemons yet."""

    def __init__(self, machine):
        self.machine, self.name = machine, secrets.token_hex(4)
        self.host, self.dpu = machine.space(), machine.space()
        self.address = self.host.address

    def join(self, *options):
        self.machine.host.do("join", self.name, self.host.path, *options)
        self.machine.dpu.do("join", self.name, self.dpu.path)
        return self.await_joined()

    def await_joined(self):
        for node in self.machine.nodes:
            node.do("status", self.name, "--wait", 2 * TIME_LIMIT_S)
        return self

    def await_ports(self, host=(), dpu=()):
        """Until each daemon knows that the other half holds just these."""
        for node, theirs in zip(self.machine.nodes, (dpu, host), strict=True):
            eventually(lambda n=node, t=theirs: set(n.pairs()[self.name]["remote"]) == set(t))


class Machine(ExitStack):
    def __init__(self, folder):
        super().__init__()
        (folder / "key").write_text(secrets.token_hex(32) + "\n")
        self.nodes = self.host, self.dpu = Node(self, "host", folder), Node(self, "dpu", folder)
        self.host.ip(f"link add pcie type veth peer name pcie netns {self.dpu.pid}")
        for number, node in enumerate(self.nodes, 1):
            # A link-local address would get its route seconds later, in the middle of a test.
            node.ip("link set pcie addrgenmode none")
            node.ip(f"address add 10.2.0.{number}/24 dev pcie", "link set pcie up")
        for node in self.nodes:
            eventually(lambda it=node: "linkdown" not in it.run("ip", "route"))
        self._switch, self._numbers = Space(self), itertools.count(2)
        self._switch.ip("link add pods type bridge", "link set pods up")

    def start(self, *options):
        for node in reversed(self.nodes):
            node.start_daemon(*options)
        return self

    def space(self):
        """As a node's own CNI plugin leaves it."""
        number = next(self._numbers)
        space = Space(self, f"10.42.0.{number}")
        self._switch.ip(
            f"link add pod{number} type veth peer name eth0 netns {space.pid}",
            f"link set pod{number} master pods up",
        )
        space.ip(f"address add {space.address}/24 dev eth0", "link set eth0 up")
        # Strict, as many distributions have it.
        space.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter")
        eventually(lambda: "linkdown" not in space.run("ip", "route"))
        return space

    def pod(self):
        return Pod(self)
