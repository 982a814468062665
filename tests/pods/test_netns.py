"""What programs see in a split network namespace. These tests share two daemons."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from metrics import Page
from split_pods import (
    INBOUND,
    INTERCEPT,
    METRICS,
    OUTBOUND,
    PROXY_UID,
    TCP,
    UDP,
    Machine,
    Space,
    assert_refused,
    assert_taken,
    assert_talk,
    original_destination,
)

pytestmark = pytest.mark.root

PROXY_PORTS = [f"tcp/{INBOUND}", f"tcp/{OUTBOUND}"]
HAPROXY = f"""
global
  uid {PROXY_UID}
  maxconn 50
defaults
  mode http
  timeout connect 10s
  timeout client 10s
  timeout server 10s
listen sidecar
  bind :{INBOUND}
  bind 127.0.0.1:{OUTBOUND}
  http-request set-header x-original %[dst]:%[dst_port]
  server original 0.0.0.0
"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("netns")) as machine:
        yield machine.start()


@pytest.fixture
def pod(machine):
    return machine.pod().join()


@pytest.mark.parametrize("where", ["127.0.0.1", "127.0.0.6", "::1", "the pod's address"])
def test_tcp_and_udp_cross_both_ways_with_their_addresses_unchanged(pod, where):
    host = pod.address if " " in where else where
    ways = [(pod.host, pod.dpu, 7001), (pod.dpu, pod.host, 7002)]
    servers = [[far.serve(port, host, kind) for kind in (TCP, UDP)] for _, far, port in ways]
    pod.await_ports(host=["tcp/7002", "udp/7002"], dpu=["tcp/7001", "udp/7001"])
    for (near, far, port), (listener, receiver) in zip(ways, servers, strict=True):
        client = near.connect(host, port)
        server = far.accept(listener)
        assert server.getpeername() == client.getsockname()
        assert server.getsockname() == client.getpeername()
        # Both are far more than a packet of the tunnel holds.
        stream, datagram = os.urandom(4 << 20), os.urandom(30_000)
        for sender, reader in ((client, server), (server, client)):
            with ThreadPoolExecutor(1) as thread, reader.makefile("rb") as file:
                thread.submit(sender.sendall, stream)
                assert file.read(len(stream)) == stream

        client = near.connect(host, port, UDP)
        client.send(datagram)
        assert receiver.recvfrom(1 << 16) == (datagram, client.getsockname())
        receiver.sendto(datagram[::-1], client.getsockname())
        assert client.recv(1 << 16) == datagram[::-1]
        assert_refused(near, host, 7003)


def test_a_port_is_taken_on_both_sides_until_its_last_socket_closes(pod):
    sharers = [pod.host.socket() for _ in range(2)]
    for sharer in sharers:
        sharer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        sharer.bind(("127.0.0.1", 8000))
    datagrams = pod.dpu.serve(53, "::", UDP)
    pod.await_ports(host=["tcp/8000"], dpu=["udp/53"])
    for host in ("0.0.0.0", "127.0.0.1", "::"):
        assert_taken(pod.dpu, 8000, host)
        assert_taken(pod.host, 53, host, UDP)

    sharers[0].close()
    datagrams.close()
    pod.dpu.serve(8000, kind=UDP)
    pod.await_ports(host=["tcp/8000"], dpu=["udp/8000"])
    assert_taken(pod.dpu, 8000)
    pod.host.serve(53, kind=UDP)

    sharers[1].close()
    pod.await_ports(host=["udp/53"], dpu=["udp/8000"])
    listener = pod.dpu.serve(8000)
    pod.await_ports(host=["udp/53"], dpu=["udp/8000", "tcp/8000"])
    client = pod.host.connect("127.0.0.1", 8000)
    server = pod.dpu.accept(listener)
    # A connection outlives its listener.
    listener.close()
    pod.await_ports(host=["udp/53"], dpu=["udp/8000"])
    assert_talk(client, server)
    assert_refused(pod.host, "127.0.0.1", 8000)


def test_a_sender_of_datagrams_follows_its_port_from_side_to_side(pod):
    sender = pod.host.socket(UDP)
    for half, side in [(pod.host, "host"), (pod.dpu, "dpu"), (pod.host, "host")]:
        with half.serve(8125, kind=UDP) as receiver:
            pod.await_ports(**{side: ["udp/8125"]})
            sender.sendto(side.encode(), ("127.0.0.1", 8125))
            assert receiver.recv(100) == side.encode()
        pod.await_ports()


def test_the_kernels_never_pick_each_other_s_ports(machine):
    pod = machine.pod()
    pod.host.run("sh", "-c", "echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range")
    pod.join().dpu.serve(40001, kind=UDP)
    pod.await_ports(dpu=["udp/40001"])
    picked = [pod.host.serve(0, kind=UDP).getsockname()[1] for _ in range(3)]
    picked += [pod.dpu.connect("127.0.0.1", 9, UDP).getsockname()[1] for _ in range(4)]
    assert sorted(picked) == [40000, *range(40002, 40008)]


def test_thousands_of_ports_that_were_bound_before_the_join_count(machine):
    pod = machine.pod()
    # The halves' daemons send them in several messages, and to the kernel in several more.
    script = """if True:
        import resource, signal, socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (4000, 4000))
        held = [socket.create_server(("", port)) for port in range(2000, 4500)]
        signal.pause()
    """
    holder = pod.dpu.start("python3", "-c", script)
    eventually(lambda: pod.dpu.run("ss", "-Hltn", "sport = 4499"))
    pod.join()
    for port in (2000, 3300, 4499):
        assert_taken(pod.host, port)
        pod.host.connect("127.0.0.1", port)
    holder.kill()
    pod.await_ports()
    pod.host.serve(3300)


def test_binds_that_no_daemon_settles_are_reported_and_each_side_keeps_its_own(machine, pod):
    def conflicts(node):
        return node.call(lambda: Page(f"http://{METRICS}/metrics")).sum(
            "netns_port_conflicts_total", side=node.side
        )

    before = [conflicts(node) for node in machine.nodes]
    try:
        # No news crosses while they stand still.
        for node in machine.nodes:
            node.daemon.send_signal(signal.SIGSTOP)
            os.waitpid(node.daemon.pid, os.WUNTRACED)
        listeners = {half: half.serve(9000) for half in (pod.host, pod.dpu)}
    finally:
        for node in machine.nodes:
            node.daemon.send_signal(signal.SIGCONT)
    pod.await_ports(host=["tcp/9000"], dpu=["tcp/9000"])
    for node, count in zip(machine.nodes, before, strict=True):
        assert node.pairs()[pod.name]["conflicts"] == ["tcp/9000"]
        assert f"pair {pod.name}: both halves have bound tcp/9000" in node.log.read_text()
        assert conflicts(node) == count + 1
    for half, listener in listeners.items():
        assert_talk(half.connect("127.0.0.1", 9000), half.accept(listener))

    listeners[pod.host].close()
    pod.await_ports(dpu=["tcp/9000"])
    assert json.loads(machine.dpu.do("status", pod.name, "--json"))["pairs"][0]["conflicts"] == []
    assert_talk(pod.host.connect("127.0.0.1", 9000), pod.dpu.accept(listeners[pod.dpu]))


def test_the_dpu_half_has_the_pod_s_address_and_still_answers_at_its_own(machine, pod):
    other = machine.space()
    listener, receiver, outside = pod.dpu.serve(80), pod.dpu.serve(80, kind=UDP), other.serve(80)
    pod.await_ports(dpu=["tcp/80", "udp/80"])
    for address in (pod.address, pod.dpu.address):
        client = other.connect(address, 80)
        server = pod.dpu.accept(listener)
        assert (server.getsockname(), server.getpeername()) == ((address, 80), client.getsockname())
        assert_talk(client, server)
    client = other.connect(pod.address, 80, UDP)
    client.send(b"ask")
    receiver.sendto(b"answer", receiver.recvfrom(100)[1])
    assert client.recv(100) == b"answer"

    client = pod.dpu.connect(other.address, 80)
    server = other.accept(outside)
    assert server.getpeername()[0] == pod.address
    assert_talk(client, server)


def test_halves_without_any_address_share_localhost(machine):
    pod = machine.pod()
    pod.host, pod.dpu = Space(machine), Space(machine)
    listener = pod.dpu.serve(80)
    pod.join()
    assert_talk(pod.host.connect("localhost", 80), pod.dpu.accept(listener))


def test_a_proxy_on_the_dpu_reads_the_original_destination(machine):
    pod, other = machine.pod().join("--intercept", INTERCEPT), machine.space()
    inbound, outbound = pod.dpu.serve(INBOUND), pod.dpu.serve(OUTBOUND, "127.0.0.1")
    app, outside = pod.host.serve(8080), other.serve(443)
    pod.await_ports(host=["tcp/8080"], dpu=PROXY_PORTS)

    client = other.connect(pod.address, 8080)
    proxied = pod.dpu.accept(inbound)
    assert original_destination(proxied) == (pod.address, 8080)
    assert proxied.getpeername() == client.getsockname()
    assert_talk(client, proxied)
    for half in (pod.host, pod.dpu):
        client = half.connect(other.address, 443)
        proxied = pod.dpu.accept(outbound)
        assert original_destination(proxied) == (other.address, 443)
        assert_talk(client, proxied)

        # Neither the proxy's own traffic nor that within the pod is intercepted.
        assert_talk(half.connect(other.address, 443, uid=PROXY_UID), other.accept(outside))
        for address in (pod.address, "127.0.0.1"):
            assert_talk(half.connect(address, 8080), pod.host.accept(app))
    for port in (INBOUND, OUTBOUND):
        assert_refused(other, pod.address, port)


def test_haproxy_is_a_sidecar_both_ways(machine, tmp_path):
    pod, other = machine.pod().join("--intercept", INTERCEPT), machine.space()
    (tmp_path / "haproxy.cfg").write_text(HAPROXY)
    pod.dpu.start("haproxy", "-db", "-f", tmp_path / "haproxy.cfg")
    pod.await_ports(dpu=PROXY_PORTS)
    eventually(lambda: len(pod.dpu.run("ss", "-Hltn").splitlines()) == 2)
    listeners = {space: space.serve(8080) for space in (pod.host, other)}
    pod.await_ports(host=["tcp/8080"], dpu=PROXY_PORTS)
    for near, far in ((other, pod.host), (pod.host, other)):
        client = near.connect(far.address, 8080)
        client.sendall(b"GET / HTTP/1.0\r\n\r\n")
        server = far.accept(listeners[far])
        assert f"x-original: {far.address}:8080\r\n".encode() in server.recv(1000)
        server.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")
        assert client.recv(1000).startswith(b"HTTP/1.0 200")


def test_other_pods_and_the_nodes_see_neither_localhost_nor_the_proxy(machine):
    before = [node.settings() for node in machine.nodes]
    meshed = machine.pod().join("--intercept", INTERCEPT)
    split, plain = machine.pod().join(), machine.space()
    meshed.dpu.serve(OUTBOUND)
    meshed.dpu.serve(6000, "127.0.0.1")
    split.dpu.serve(6001, "127.0.0.1")
    meshed.await_ports(dpu=[f"tcp/{OUTBOUND}", "tcp/6000"])
    split.await_ports(dpu=["tcp/6001"])

    for space in (split.host, split.dpu, plain, *machine.nodes):
        assert_refused(space, "127.0.0.1", 6000)
    for address in (split.address, split.dpu.address):
        assert_refused(plain, address, 6001)
    listeners = {space: space.serve(6000) for space in (split.host, plain, *machine.nodes)}
    assert_talk(split.host.connect(plain.address, 6000), plain.accept(listeners[plain]))
    assert_talk(plain.connect(split.address, 6000), split.host.accept(listeners[split.host]))
    assert [node.settings() for node in machine.nodes] == before


def test_the_tunnel_drops_frames_that_are_not_from_the_other_half(pod):
    receiver = pod.dpu.serve(5000, kind=UDP)
    pod.await_ports(dpu=["udp/5000"])
    own = json.loads(pod.host.run("ip", "-json", "link", "show", "hetero0"))[0]["address"]
    neighbour = pod.host.run("ip", "-4", "neighbour", "show", "dev", "hetero0").split()
    for mac in ("02:00:00:00:00:01", own):
        # A new address empties the table of neighbours.
        pod.host.ip(
            f"link set hetero0 address {mac}",
            f"neighbour replace {' '.join(neighbour[:3])} dev hetero0",
        )
        pod.host.connect("127.0.0.1", 5000, UDP).send(mac.encode())
    assert receiver.recv(100) == own.encode()
