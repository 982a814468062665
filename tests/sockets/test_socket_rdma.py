"""hetero-socket over RDMA, between an x86 host and an arm64 DPU that share no memory."""

import json
import secrets
import subprocess
from contextlib import closing

import pytest

from differential import puppets
from differential.scenarios import SCENARIOS
from differential.scripts import EVERY, WALKS
from harness import ROOT, eventually
from offpath.lab import servers
from offpath.targets import Place
from offpath.targets.vm.cluster import Cluster, Shape, fabric_address, link_address
from offpath.targets.vm.job import Job

pytestmark = [pytest.mark.guests, pytest.mark.timeout(600)]

HOST, DPU = PLACES = Place(0), Place(0, "dpu")
TIME_LIMIT_S = 120
#: An end, a return with unread bytes, and a little of everything.
FEW = ["half_closing", "a_connection_is_sent_to_a_program_that_is-plain", "seed-0"]
ECHO = """
import socket, sys
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as it:
    try:
        for turn in range(10**9):
            it.sendall(b"ping")
            if it.recv(4, socket.MSG_WAITALL) != b"ping":
                sys.exit("ended")
    except OSError as error:
        sys.exit(type(error).__name__)
"""


class Pair:
    def __init__(self, cluster):
        self.cluster, self.guests = cluster, {it: cluster.guest(it) for it in PLACES}
        self._key, self._brokers = cluster.scratch / "key", {}
        self._key.write_text(secrets.token_hex(32))
        for place, compiler in zip(PLACES, ("cc", "aarch64-linux-gnu-gcc"), strict=True):
            puppets.build(cluster.scratch, compiler, place.side)

    def start(self, place, *command, **options):
        log = self.cluster.logs / f"{secrets.token_hex(4)}@{place.side}.log"
        return Job(self.guests[place], [*map(str, command)], log, **options)

    def brokers(self, stall="1h"):
        """By place. Each listens at `@STALL`."""
        if stall not in self._brokers:
            link = f"{fabric_address(DPU)}:{self.cluster.new_port()}"
            options = ["--listen", f"@{stall}", "--stall", stall, "--rdma", "32MiB", "--link", link]
            self._brokers[stall] = {
                it: self.start(
                    it,
                    "offpath-socket",
                    "broker",
                    *options,
                    "--side",
                    it.side,
                    "--key-file",
                    self._key,
                )
                for it in PLACES[::-1]
            }
        eventually(lambda: self.status(DPU, stall).get("partner"), TIME_LIMIT_S)
        return self._brokers[stall]

    def status(self, place, stall="1h"):
        command = ["offpath-socket", "status", "--broker", f"@{stall}"]
        failed, output = self._brokers[stall][place].beside(command, TIME_LIMIT_S)
        return {} if failed else json.loads(output)

    def exec(self, place, *command, **options):
        self.brokers()
        return self.start(
            place, "offpath-socket", "exec", "--broker", "@1h", "--", *command, **options
        )

    def await_listener(self, place, port):
        row = f":{port:04X} 00000000:0000 0A"
        eventually(lambda: row in self.guests[place].shell("cat /proc/net/tcp"), TIME_LIMIT_S)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    shape = Shape(windows=[[]], extra_memory_mib=0)
    with closing(Cluster(shape, tmp_path_factory.mktemp("rdma-sockets"))) as cluster:
        yield Pair(cluster)


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "names",
    [FEW, pytest.param([*SCENARIOS, *[*WALKS][:10]], marks=pytest.mark.full)],
    ids=["few", "all"],
)
def test_between_the_guests_it_does_as_the_kernel_does(pair, names):
    for stall in {EVERY[it].stall for it in names}:
        pair.brokers(stall)
    scratch, port = pair.cluster.scratch, pair.cluster.new_port()
    door = f"{link_address(HOST)}:{port}"
    path = {"PYTHONPATH": f"{ROOT}/testbed:{ROOT}/tests/sockets"}
    module = ["python3", "-m", "differential.between_guests", scratch, *map(fabric_address, PLACES)]
    director = pair.start(HOST, *module, door, *names, environment=path)
    row = f":{port:04X} 00000000:0000 0A"
    eventually(lambda: row in pair.guests[HOST].shell("cat /proc/net/tcp"), TIME_LIMIT_S)
    pair.start(DPU, scratch / "dpu", environment={"PUPPET_LINE": door})
    assert director.wait(3500) == 0, director.output()
    said = [it for it in director.output().splitlines() if it.startswith(("same: ", "differs: "))]
    assert said == [f"same: {it}" for it in names], director.output()


@pytest.fixture
def talking(pair):
    """A client on the host and an echo on the DPU, once their bytes go by RDMA."""
    echo, source = pair.cluster.scratch / "echo", ROOT / "tests/sockets/echo_check.c"
    subprocess.run(["aarch64-linux-gnu-gcc", "-O2", "-pthread", "-o", echo, source], check=True)
    server = pair.exec(DPU, echo, port := pair.cluster.new_port())
    pair.await_listener(DPU, port)
    before = pair.status(HOST)["bytes"]
    client = pair.exec(HOST, "python3", "-Sc", ECHO, fabric_address(DPU), port)
    eventually(lambda: pair.status(HOST)["bytes"] > before + 400, TIME_LIMIT_S)
    yield client, server
    for job in (client, server):
        job.stop()


@pytest.mark.full
def test_a_killed_peer_ends_the_stream_and_leaves_no_memory(pair, talking):
    client, server = talking
    pair.guests[DPU].shell(f"kill -KILL {server.pid}")
    assert client.wait(TIME_LIMIT_S) == 1
    assert client.output().strip() in {"ended", "ConnectionResetError"}
    for place in PLACES:
        eventually(lambda it=place: pair.status(it)["connections"] == pair.status(it)["lent"] == 0)


@pytest.mark.full
def test_a_cut_link_resets_the_stream_and_the_brokers_meet_again(pair, talking):
    client, _ = talking
    pair.guests[DPU].set_link("fabric", False)
    try:
        assert (client.wait(TIME_LIMIT_S), client.output().strip()) == (1, "ConnectionResetError")
        eventually(lambda: not pair.status(DPU)["partner"], TIME_LIMIT_S)
    finally:
        pair.guests[DPU].set_link("fabric", True)
    pair.brokers()


@pytest.mark.full
def test_nginx_on_the_dpu_proxies_to_an_app_on_the_host_off_tcp(pair):
    scratch, workloads = pair.cluster.scratch, ROOT / "experiments/heteropod/workloads"
    config = servers.proxy_config("/tmp/nginx", "0.0.0.0:8000", f"{fabric_address(HOST)}:8001")
    config = config.replace("access_log off;", "access_log off; client_body_buffer_size 1m;")
    (scratch / "nginx.conf").write_text(config)
    origin = workloads.joinpath("origin.py").read_text().replace("127.0.0.1", "0.0.0.0")
    pair.exec(HOST, "python3", "-c", origin, 8001)
    pair.exec(DPU, "nginx", "-p", "/tmp", "-e", "stderr", "-c", scratch / "nginx.conf")
    pair.await_listener(HOST, 8001)
    pair.await_listener(DPU, 8000)
    script = """
import http.client, os, sys
def on_tcp():
    names, counts = [it.split() for it in open("/proc/net/netstat") if it.startswith("TcpExt:")]
    return int(counts[names.index("TCPOrigDataSent")])
nginx = http.client.HTTPConnection(sys.argv[1], 8000)
def exchange(times, size):
    for _ in range(times):
        nginx.request("POST", "/reverse", body := os.urandom(size))
        assert nginx.getresponse().read() == body[::-1]
exchange(300, 100)
before = on_tcp()
exchange(20, 200_000)
print(on_tcp() - before)
"""
    before = pair.status(HOST)["bytes"]
    client = pair.exec(HOST, "python3", "-c", script, fabric_address(DPU))
    assert client.wait(4 * TIME_LIMIT_S) == 0, client.output()
    # Each body crosses four times, and the host sends it twice. Every segment with data is counted
    # as a full one. The others are the brokers' keep-alives, which go by the clock.
    payload, mtu = 4 * 20 * 200_000, 4200
    assert int(client.output()) * mtu < payload / 2 / 100
    assert pair.status(HOST)["bytes"] - before > 0.99 * payload
