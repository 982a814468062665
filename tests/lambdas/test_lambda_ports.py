"""Lambdas on DPDK's ports: right answers on a bad network, and what a failed start says."""

import json
import os
import random
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from harness import eventually, is_running
from offpath import installation
from offpath.base.errors import OffpathError
from offpath.lab import lambdas
from offpath.lab.lambdas import Call, Report, Server
from offpath.lab.namespaces import Namespace
from offpath.lab.servers import memcached as start_memcached
from offpath.targets import Local

pytestmark = [pytest.mark.root, pytest.mark.lambdas]

BAD_NETWORK = {"loss": 0.05, "duplicate": 0.05, "reorder": 0.2}
HUGEPAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with Local(tmp_path_factory.mktemp("logs")) as target:
        yield target


@pytest.fixture(scope="module")
def web(target):
    return lambdas.web(target, 3)


@pytest.fixture(scope="module")
def pages(target):
    return lambdas.write_calls(target, "pages", lambdas.web_calls(3))


class Inside:
    """A target whose processes all run in one network namespace."""

    def __init__(self, namespace):
        self.namespace = namespace

    def __getattr__(self, name):
        return getattr(self.namespace.target, name)

    def run(self, command):
        return self.namespace.run(command)

    def start(self, name, command, address=None, _place=None):
        pid = self.namespace.start(name, command, [int(address.split(":")[1])] if address else [])
        self.namespace.settle()
        return pid


def cable(near, far, near_name, far_name):
    peer = ["peer", "name", far_name, "netns", str(far.pid)]
    near.run(["ip", "link", "add", near_name, "type", "veth", *peer])
    for side, name in ((near, near_name), (far, far_name)):
        side.run(["ip", "link", "set", name, "up"])


@pytest.fixture(scope="module", params=["memif", "af_packet", "udp"])
def served(request, target, web):
    """Where commands run, the runtime as a client there names it, and its memcached."""
    kind, where = request.param, target
    port = theirs = lambdas.memif(target, kind) if kind == "memif" else kind
    if kind == "af_packet":
        where = Inside(Namespace(target, "wire"))
        cable(where.namespace, where.namespace, "nic", "client")
        port, theirs = "af_packet:nic", "af_packet:client"
    memcached = start_memcached(where, f"memcached-{kind}")
    functions = web | lambdas.kv(target, memcached) | lambdas.grey(target)
    with lambdas.runtime(where, kind, functions, port) as server:
        yield where, Server(server.address, theirs), memcached


def on_a_bad_network(served, calls, count):
    where, server, _ = served
    file = lambdas.write_calls(where, "calls", calls)
    report = server.load(where, file, count=count, in_flight=16, **BAD_NETWORK)
    assert report.checked == count
    assert report.retries > 0


def test_web_servers_answer_on_a_bad_network(served):
    on_a_bad_network(served, lambdas.web_calls(3), 600)


def test_images_of_any_size_turn_grey_on_a_bad_network(served):
    # None, one, either side of a full packet each way, and many windows of packets.
    sizes = [0, 1, 360, 361, 1440, 1441, 20_000, 256 * 256]
    on_a_bad_network(served, [lambdas.grey_call(it, seed=it) for it in sizes], 4 * len(sizes))


def test_the_key_value_clients_write_and_read_memcached_on_a_bad_network(served):
    where, _, memcached = served
    generator = random.Random(1)
    values = {b"k%d" % it: generator.randbytes(generator.randrange(1200)) for it in range(150)}
    calls = lambdas.kv_calls(values)
    on_a_bad_network(served, calls[::2], len(values))
    on_a_bad_network(served, calls[1::2], len(values))

    ask = "import socket, sys; s = socket.create_connection(sys.argv[1].split(':'))\n"
    ask += "s.sendall(b'stats\\r\\nquit\\r\\n'); print(s.makefile().read())"
    stats = dict(re.findall(r"STAT (\w+) (\d+)", where.run(["python3", "-c", ask, memcached])))
    # However often its request came, each SET ran once.
    assert int(stats["cmd_set"]) == int(stats["curr_items"]) == len(values)


@pytest.mark.parametrize("options", [{}, {"flood": True}])
def test_the_load_generator_stops_at_a_wrong_reply(served, options):
    where, server, _ = served
    right = lambdas.web_calls()[0]
    wrong = Call(right.id, right.path, b"1", right.reply)
    file = lambdas.write_calls(where, "wrong", [right, wrong])
    with pytest.raises(OffpathError, match=r'call 1 is wrong.*page 1.*not ".*page 0'):
        server.load(where, file, count=10, **options)


def test_a_failed_call_is_no_reply(served):
    where, server, _ = served
    file = lambdas.write_calls(where, "absent", [Call(99, "/", b"", b"")])
    with pytest.raises(OffpathError, match="2 calls failed"):
        server.load(where, file, count=2)


def test_a_memif_outlives_peers_that_are_killed_under_load(target, web, pages):
    port = lambdas.memif(target, "lasting")
    with lambdas.runtime(target, "lasting", web, port) as server:
        for _ in range(3):
            pid = target.start("peer", server.client(pages, flood=True, in_flight=256, seconds=30))
            before = target.cpu_seconds(server.pids)
            eventually(lambda then=before: target.cpu_seconds(server.pids) > then + 0.1)
            os.kill(pid, signal.SIGKILL)
            assert server.load(target, pages, count=100).checked == 100
    assert not Path(port.removeprefix("memif:")).exists()


ECHO = """
import socket, sys
s = socket.socket(type=socket.SOCK_DGRAM)
# With SO_NO_CHECK, as a veth leaves checksums for a NIC to fill in.
s.setsockopt(socket.SOL_SOCKET, 11, 1)
if sys.argv[1] == "serve":
    s.bind(("", 9000))
    print("bound", flush=True)
    text, peer = s.recvfrom(99)
    s.sendto(text.upper(), peer)
else:
    s.settimeout(10)
    s.sendto(b"for the host", (sys.argv[1], 9000))
    print(s.recv(99).decode())
"""


def test_between_two_kernels_it_answers_calls_and_passes_on_the_rest(target, web, pages):
    dpu = Namespace(target, "dpu")
    client, host = (Namespace(target, name, beside=dpu) for name in ("outside", "host"))
    for side, name, address in ((client, "wire", "192.0.2.2/24"), (host, "pcie", "192.0.2.3/24")):
        cable(dpu, side, name, "eth0")
        side.run(["ip", "address", "add", address, "dev", "eth0"])
    command = lambdas.command(target, "between", web, "af_packet:wire")
    dpu.start("between", [*command, "--host=af_packet:pcie"])
    host.start("echo", ["python3", "-c", ECHO, "serve"])
    target.await_output("between", "(ready)")
    target.await_output("echo", "(bound)")

    calls = Server(lambdas.STATION, "udp").client(pages, count=50)
    assert Report.read(client.run(calls)).checked == 50
    assert client.run(["python3", "-c", ECHO, "192.0.2.3"]) == "FOR THE HOST\n"
    target.stop("between")


def test_two_cores_answer_at_the_kernel_s_own_address_and_leave_it_the_rest(target, web, pages):
    dpu = Namespace(target, "sharing")
    client = Namespace(target, "caller", beside=dpu)
    own, _ = dpu.link(client, 1)
    command = lambdas.command(target, "cores", web, "af_packet:link1", f"{own}:4780")
    dpu.start("cores", [*command, "--cores=2"])
    dpu.start("kernel", ["python3", "-c", ECHO.replace("192.0.2.3", own), "serve"])
    target.await_output("cores", "(ready)")
    target.await_output("kernel", "(bound)")

    calls = Server(f"{own}:4780", "udp").client(pages, count=500, flows=32, in_flight=32)
    assert Report.read(client.run(calls)).checked == 500
    assert client.run(["python3", "-c", ECHO, own]) == "FOR THE HOST\n"
    target.stop("cores")


def refusal(target, web, port, *options, **environment):
    command = [*lambdas.command(target, "refused", web, port), *options]
    environment = installation.environment() | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode in (1, 2), done.stderr
    assert not done.stdout
    return done.stderr


def test_a_missing_dpdk_is_named_and_udp_needs_none(target, web, pages, tmp_path):
    absent = {"OFFPATH_DPDK_LIBRARY": str(tmp_path / "absent.so")}
    said = refusal(target, web, f"memif:{tmp_path}/s", **absent)
    assert re.search(r"DPDK is missing.*absent\.so.*offpath setup dpdk", said)
    without = ["env", *map("=".join, absent.items())]
    with lambdas.runtime(target, "plain", web, "udp", without) as server:
        assert server.load(target, pages, count=3).checked == 3


@pytest.mark.parametrize(
    ("port", "driver"),
    [("memif:s", "net_memif"), ("af_packet:lo", "net_af_packet"), ("mlx5:00:1f.7", "net_mlx5")],
)
def test_a_missing_driver_is_named(target, web, tmp_path, port, driver):
    shim = installation.root() / "target/lib/liboffpath_dpdk.so"
    eal = Path(re.search(r"/\S+/librte_eal\.so\S*", target.run(["ldd", str(shim)]))[0])
    for library in eal.parent.glob("librte_*"):
        if driver not in library.name:
            (tmp_path / library.name).symlink_to(library)
    # Drivers are taken from beside the librte_eal that is in use.
    elsewhere = {"LD_PRELOAD": str(tmp_path / eal.name), "LD_LIBRARY_PATH": str(eal.parent)}
    said = refusal(target, web, port, **elsewhere)
    assert re.search(f"driver {driver} is missing.*librte-{driver.replace('_', '-')}", said)


@pytest.mark.parametrize(
    ("port", "cause"),
    [
        ("tap:0", "memif:SOCKET, af_packet:INTERFACE or mlx5:DEVICE"),
        ("memif:/" + "a" * 200, "107 bytes is the most"),
        ("memif:{folder}/no/such/folder", "cannot write to"),
        ("memif:{folder}/file", "a file that is no socket is in the way"),
        ("memif:{folder}/taken", "another process listens"),
        ("af_packet:absent0", "no such interface|CAP_NET_RAW"),
        ("mlx5:ffff:ff:1f.7", r"mlx5:ffff:ff:1f\.7: DPDK finds no such device"),
    ],
)
def test_a_port_that_cannot_open_says_why(target, web, tmp_path, port, cause):
    (tmp_path / "file").write_text("kept")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(str(tmp_path / "taken"))
        other.listen()
        assert re.search(cause, refusal(target, web, port.format(folder=tmp_path)))
    assert sorted(it.name for it in tmp_path.iterdir()) == ["file", "taken"]


def test_the_socket_of_a_killed_runtime_is_taken_over(target, web, pages):
    # Relative, and in another case.
    with lambdas.runtime(target, "killed", web, "MEMIF:again.sock") as server:
        os.kill(server.pids[0], signal.SIGKILL)
    with lambdas.runtime(target, "again", web, server.port) as server:
        assert server.load(target, pages, count=3).checked == 3


@pytest.fixture
def free_hugepages():
    """Adds some for the test, which takes root, and gives what counts the free ones."""
    total = HUGEPAGES / "nr_hugepages"
    before = int(total.read_text())
    total.write_text(str(before + 32))
    try:
        assert int(total.read_text()) == before + 32, "the kernel has no room for hugepages"
        yield lambda: int((HUGEPAGES / "free_hugepages").read_text())
    finally:
        total.write_text(str(before))


def test_no_hugepage_outlasts_a_failed_start_or_a_kill(target, web, pages, free_hugepages):
    free, port = free_hugepages(), lambdas.memif(target, "huge")
    # By then DPDK has its memory, and the first port its buffers.
    assert "no such interface" in refusal(target, web, port, "--host=af_packet:absent0")
    assert not Path(port.removeprefix("memif:")).exists()
    eventually(lambda: free_hugepages() >= free)

    with lambdas.runtime(target, "huge", web, port) as server:
        assert server.load(target, pages, count=3).checked == 3
        status = Path(f"/proc/{server.pids[0]}/status").read_text()
        assert re.search(r"HugetlbPages:\s+[1-9]", status)
        os.kill(server.pids[0], signal.SIGKILL)
        eventually(lambda: not is_running(server.pids[0]))
    eventually(lambda: free_hugepages() >= free)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("[]", {}, "there are none"),
        ('[{"request": "0g", "reply": ""}]', {}, "cannot read the calls"),
        (json.dumps([{"request": "00" * 1441, "reply": ""}]), {"flood": True}, "1440 bytes"),
        ('[{"request": "", "reply": ""}]', {"loss": 1}, "from 0 to below 1"),
        ('[{"request": "", "reply": ""}]', {"in_flight": 1025}, "1..=1024"),
    ],
)
def test_the_load_generator_refuses_bad_input(target, text, options, cause):
    server = Server(target.reserve_address(), "udp")
    with pytest.raises(OffpathError, match=cause):
        server.load(target, target.write("bad.json", text), **options)
