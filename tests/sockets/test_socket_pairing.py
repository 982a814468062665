"""hetero-socket between a host's broker and a DPU's: on one kernel, and on two."""

import json
import secrets
import subprocess
from contextlib import closing

import pytest

from brokers import MIB, Pair
from harness import ROOT, eventually
from offpath.targets import Place
from offpath.targets.vm.cluster import Cluster, Shape, link_address
from offpath.targets.vm.job import Job


@pytest.fixture
def pair(tmp_path):
    with Pair(tmp_path) as pair:
        yield pair


@pytest.mark.parametrize("sides", ["host dpu", "dpu host", "dpu dpu", "host host"])
def test_ends_on_either_side_share_the_window(pair, sides):
    brokers = pair.both()
    client, server = (brokers[side].program() for side in sides.split())
    client.connect_to(server)
    before = brokers["host"].status()["bytes"]
    # More than the window holds, so that each must wake the other.
    client.begin(f"it.sendall(bytes(range(256)) * {MIB // 16})")
    assert server(f"take(it, {16 * MIB}) == bytes(range(256)) * {MIB // 16}") == "True"
    assert (client.result(), brokers["host"].status()["bytes"]) == ("None", before + 16 * MIB)

    assert int(client("fill(it)")) > MIB
    server.kill()
    assert client("it.recv(1)") == "ConnectionResetError"
    client.kill()
    eventually(lambda: all(it.status()["lent"] == 0 for it in brokers.values()))


@pytest.mark.parametrize(("lost", "kept"), [("dpu", "host"), ("host", "dpu")])
def test_losing_a_broker_resets_connections_and_a_new_one_is_found(pair, lost, kept):
    brokers = pair.both()
    client, server = brokers[lost].program(), brokers[kept].program()
    client.connect_to(server)
    server.begin("it.recv(1)")
    brokers[lost].kill()
    assert (server.result(), client("it.send(b'.')")) == ("ConnectionResetError",) * 2
    client.connect_to(server, is_fast=False)

    brokers[lost] = pair.broker(lost)
    eventually(lambda: brokers["dpu"].status()["partner"])
    client.connect_to(server)
    assert brokers["host"].carries(client, server) == 10


@pytest.mark.parametrize("cause", ["stall", "exec"])
def test_a_connection_between_the_sides_returns_with_its_bytes(pair, cause):
    brokers = pair.both(stall="50ms" if cause == "stall" else "1h")
    client, server = brokers["host"].program(), brokers["dpu"].program()
    client.connect_to(server)
    client("it.send(b'banana')")
    if cause == "stall":
        eventually(lambda: brokers["host"].status()["connections"] == 0)
    server.begin("os.dup2(it.fileno(), 0), os.dup2(0, 1), os.execlp('sed', 'sed', 's/a/b/')")
    client("it.shutdown(socket.SHUT_WR)")
    assert client("take(it, 99)") == "b'bbnana'"


@pytest.mark.parametrize("who", ["reader", "writer"])
def test_input_that_was_readable_stays_so_after_a_half_close(pair, who):
    brokers = pair.both()
    writer, reader = brokers["host"].program(), brokers["dpu"].program()
    writer.connect_to(reader)
    writer("it.sendall(bytes(4000))")
    assert reader("len(select.select([it], [], [])[0])") == "1"
    if who == "reader":
        reader.begin("it.shutdown(socket.SHUT_WR) or len(it.recv(1, socket.MSG_DONTWAIT))")
        assert reader.result() == "1"
    else:
        reader.begin("sum(len(it.recv(1, socket.MSG_DONTWAIT)) for _ in range(4000))")
        writer("it.shutdown(socket.SHUT_WR)")
        assert reader.result() == "4000"


def test_a_wrong_key_or_window_is_named(pair):
    host, dpu = pair.broker("host"), pair.broker("dpu", key="0" * 64)
    assert any("another cluster key" in line for line in dpu.process.stdout)
    assert (host.status()["partner"], dpu.status()["partner"]) == (False, False)
    dpu.kill()
    dpu = pair.broker("dpu", window=pair.new_window())
    assert "not the memory that the host's broker has" in dpu.process.stdout.read()
    assert dpu.process.wait() == 1


@pytest.mark.guests
@pytest.mark.full
@pytest.mark.timeout(400)
def test_an_x86_and_an_arm64_program_talk_through_their_window(tmp_path):
    places, time_limit, stream = (Place(0), Place(0, "dpu")), 90, 3 * (2 * MIB - 1)
    with closing(Cluster(Shape(windows=[[MIB]], extra_memory_mib=0), tmp_path)) as cluster:
        guests = {place: cluster.guest(place) for place in places}
        key = cluster.scratch / "key"
        key.write_text(secrets.token_hex(32))
        brokers = {}
        for place, compiler in zip(places, ("cc", "aarch64-linux-gnu-gcc"), strict=True):
            source = ROOT / "tests/sockets/echo_check.c"
            subprocess.run(
                [compiler, "-O2", "-pthread", "-o", cluster.scratch / place.side, source],
                check=True,
            )
            command = f"offpath-socket broker --listen @pod --side {place.side} --quota 256KiB"
            command += " --stall 1h"
            command += f" --window {cluster.windows[0][0].device} --key-file {key}"
            command += f" --link {link_address(places[1])}:7480"
            brokers[place] = Job(guests[place], command.split(), tmp_path / f"{place.side}.log")

        def ask(place, command):
            return brokers[place].beside(command.split(), time_limit)

        def status(place):
            failed, output = ask(place, "offpath-socket status --broker @pod")
            return {} if failed else json.loads(output)

        def echo_check(place):
            return f"offpath-socket exec --broker @pod -- {cluster.scratch / place.side} 7000"

        def link_bytes():
            return int(guests[places[0]].shell("cat /sys/class/net/pcie/statistics/rx_bytes"))

        eventually(lambda: status(places[1]).get("partner"), time_limit)
        before = link_bytes()
        for client, server in (places, places[::-1]):
            Job(guests[server], echo_check(server).split(), tmp_path / f"echo@{server.side}.log")
            # 1B58 is the port, and 0A the state LISTEN.
            listens, guest = ":1B58 00000000:0000 0A", guests[server]
            eventually(
                lambda it=guest, row=listens: row in it.shell("cat /proc/net/tcp"), time_limit
            )
            failed, output = ask(client, f"{echo_check(client)} {link_address(server)}")
            assert (failed, output.strip()) == (0, str(stream))
        # A connection's last bytes go through the kernel.
        assert status(places[0])["bytes"] >= 3 * stream
        assert link_bytes() - before < 2 * stream / 2
