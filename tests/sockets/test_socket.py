"""hetero-socket's command and broker. `test_socket_differential` has the socket calls."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from brokers import PROGRAM, Broker, Program, talk
from harness import NOBODY, eventually, offpath
from metrics import Page
from offpath import installation

KIB, MIB = 1 << 10, 1 << 20
LIBRARY = installation.binaries() / "liboffpath_socket.so"


@pytest.fixture
def broker():
    with Broker() as broker:
        yield broker


def run(*arguments, **options):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, **options)


def test_exec_finds_one_broker_for_an_instance_and_it_leaves_with_them(tmp_path):
    environment = {**os.environ, "OFFPATH_STATE_DIR": str(tmp_path)}
    elsewhere = {**os.environ, "OFFPATH_STATE_DIR": str(tmp_path / "other")}
    prefix = [sys.executable, "-m", "offpath", "exec", "--"]
    with ExitStack() as cleanup:
        client, server = (Program(cleanup, prefix, env=environment) for _ in range(2))
        client.connect_to(server)
        talk(client, server)
        assert client("os.wait()") == "ChildProcessError"
        stranger = Program(cleanup, prefix, env=elsewhere)
        stranger.connect_to(server)
        talk(stranger, server)
        assert json.loads(run("status", env=environment).stdout)["bytes"] == 10
    for each in (environment, elsewhere):
        eventually(lambda each=each: "no broker answers" in run("status", env=each).stderr)


def test_exec_becomes_the_command(tmp_path):
    environment = {"OFFPATH_STATE_DIR": str(tmp_path), "LD_PRELOAD": "libm.so.6"}
    script = 'printf "%s|" "$@" "$LD_PRELOAD"; cat; grep SigIgn /proc/self/status; exit 7'
    words = ["--help", "a b", "--", "$HOME"]
    done = offpath("exec", "sh", "-c", script, "sh", *words, env=environment, input="in|")
    *printed, ignored = done.stdout.split("|")
    assert (done.returncode, printed) == (7, [*words, f"{LIBRARY}:libm.so.6", "in"])
    assert not int(ignored.split()[1], 16) & 1 << signal.SIGPIPE - 1

    done = offpath("exec", "--", "no-such-program", env=environment)
    assert (done.returncode, "cannot run no-such-program" in done.stderr) == (2, True)
    done = offpath("exec", "--broker", tmp_path / "none", "--", "true")
    assert (done.returncode, "no broker answers" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--record 4KiB", "the least is 64"),
        ("--arena lots", "give a size"),
        ("--quota 2GiB", "the most is 1"),
        ("--allow 90-80", "rising ranges"),
        ("--allow 70000", "from 1 to 65535"),
        ("--side host", "--window"),
        ("--side host --window /dev/null --link 127.0.0.1:1 --key-file /dev/null", "devdax"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, complaint):
    done = run("broker", "--listen", tmp_path / "broker", *options.split())
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "broker").exists()


def test_a_broker_takes_over_only_the_address_of_a_dead_one(tmp_path):
    address = tmp_path / "broker"
    address.write_text("precious")
    assert run("broker", "--listen", address).returncode == 1
    assert address.read_text() == "precious"
    address.unlink()
    with Broker(address=address) as first:
        assert "in use" in run("broker", "--listen", address).stderr
        client, server = first.connection()
        first.kill()
        talk(client, server)
        client.connect_to(server)
        talk(client, server)
        with Broker(address=address) as second:
            client.connect_to(server)
            talk(client, server)
            assert second.status()["bytes"] == 10
            second.process.terminate()
            assert (second.process.wait(), address.exists()) == (0, False)


WRITERS = {
    "blocking": "it.sendall(bytes(size))",
    "poll": "it.settimeout(99), it.sendall(bytes(size))",
    "epoll": "send_on_edges(it, size)",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_client_s_head_start_ends_though_nobody_accepts(broker, writer):
    client, server = broker.program(), broker.program()
    port, size = server.listen(), 40 * KIB
    assert "Error" not in client(f"(size := {size}), (it := dial({port})), {WRITERS[writer]}")
    assert server(f"len(take(listener.accept()[0], {size}))") == str(size)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_client_that_is_ahead_waits_for_shared_memory(broker, writer):
    client, server = broker.program(), broker.program()
    port, size = server.listen(), 8 * MIB

    def bytes_by_the_kernel():
        before = broker.status()["bytes"]
        client.begin(f"(size := {size}), (it := dial({port})), {WRITERS[writer]}")
        server("select.select([listener], [], []), select.select([], [], [], 0.02)")
        assert server(f"len(take(listener.accept()[0], {size}))") == str(size)
        assert "Error" not in client.result()
        return size - (broker.status()["bytes"] - before)

    # A machine can be busy for longer than the client waits.
    eventually(lambda: bytes_by_the_kernel() == 16 * KIB)


def test_only_allowed_ports_are_fast():
    with ExitStack() as cleanup:
        # The ports must be known before the broker starts, so the server finds it later.
        address = f"@offpath-test-{os.getpid()}"
        variables = {"LD_PRELOAD": str(LIBRARY), "OFFPATH_SOCKET_BROKER": address}
        allowed, barred = (Program(cleanup, env=variables) for _ in range(2))
        ports = {server: server.listen() for server in (allowed, barred)}
        broker = cleanup.enter_context(Broker("--allow", f"1-2,{ports[allowed]}", address=address))
        client = broker.program()
        for server, carried in ((barred, 0), (allowed, 10)):
            client.connect_to(server, ports[server])
            talk(client, server)
            assert broker.status()["bytes"] == carried


def test_prometheus_can_read_the_counts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with Broker("--metrics", address) as broker:
        talk(*broker.connection())
        page = Page(f"http://{address}/metrics")
    assert (page.sum("socket_connections"), page.sum("socket_written_bytes_total")) == (1, 10)
    check = [installation.which("promtool"), "check", "metrics"]
    subprocess.run(check, input=page.text, text=True, check=True)


def test_connections_beyond_the_limit_are_plain_until_one_ends():
    with Broker("--connections", 1) as broker:
        first, second = broker.connection(), broker.connection()
        talk(*second)
        assert {"bytes": 0, "overflows": 2}.items() <= broker.status().items()
        for program in first:
            program.kill()
        second[0].connect_to(second[1])
        talk(*second)
        assert broker.status()["bytes"] == 10


def test_the_arena_is_lent_within_quotas_and_comes_back_from_the_dead():
    with Broker("--arena", "3MiB", "--quota", "2MiB") as broker:
        connections = [broker.connection() for _ in range(3)]
        held = [int(client("fill(it)")) - 64 * KIB for client, _ in connections]
        assert (held, broker.status()["lent"]) == ([2 * MIB, MIB, 0], 3 * MIB)

        starved, reader = connections[2]
        starved.begin(f"it.sendall(bytes({MIB}))")
        assert reader(f"len(take(it, {MIB + 64 * KIB}))") == str(MIB + 64 * KIB)
        assert starved.result() == "None"

        for program in connections[0]:
            program.kill()
        assert broker.status()["lent"] == MIB
        assert int(starved("fill(it)")) == 2 * MIB + 64 * KIB
        for program in (*connections[1], *connections[2]):
            program.kill()
        assert broker.status()["memory"] < 64 * KIB


def test_a_thousand_idle_connections_hold_little_and_never_wake(broker):
    # Each program has 1,024 numbers, and the library must leave it all of them.
    client, server = (broker.program(["prlimit", "--nofile=1024:4096"]) for _ in range(2))
    port = server.listen()
    assert client(f"len(ends := [dial({port}) for _ in range(1000)])") == "1000"
    assert server("len(ends := [listener.accept()[0] for _ in range(1000)])") == "1000"
    server.begin(f"any(end.sendall(take(end, {MIB})) for end in ends)")
    echoes = f"(end.sendall(word) or take(end, {MIB}) == word for end in ends)"
    assert client(f"(word := os.urandom({MIB})) and sum({echoes})") == "1000"
    assert server.result() == "False"
    status = broker.status()
    assert (status["connections"], status["bytes"]) == (1000, 2000 * MIB)
    assert status["memory"] <= 256 * MIB

    server("(poller := select.epoll()) and any(poller.register(it, 1) for it in ends)")
    server.begin("len(poller.poll())")
    client.begin("select.select(ends, [], [])")

    def activity():
        return [Path(f"/proc/{it.process.pid}/schedstat").read_text() for it in (client, server)]

    def is_still():
        before = activity()
        time.sleep(0.5)
        return activity() == before

    eventually(is_still)
    client.kill()
    assert int(server.result()) > 0


def test_a_dead_end_is_not_paired_with_a_stranger_at_its_address(broker):
    server, first, stranger = broker.program(), broker.program(), Program(broker)
    port = server.listen()
    source = int(first(f"(it := dial({port})).getsockname()[1]"))
    first("it.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1]) + bytes(7))")
    first.kill()
    assert stranger(f"bool(it := dial({port}, {source}))") == "True"
    assert server("len([it := listener.accept()[0] for _ in range(2)])") == "2"
    talk(server, stranger)


def test_a_connection_can_be_passed_to_another_process(broker, tmp_path):
    (client, server), worker = broker.connection(), broker.program()
    door, unix = repr(str(tmp_path / "door")), "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)"
    worker(f"(door := {unix}).bind({door})")
    client("it.send(b'early')")
    server(f"(door := {unix}).connect({door}), socket.send_fds(door, [b'.'], [it.fileno()])")
    server.kill()
    worker("(it := socket.socket(fileno=socket.recv_fds(door, 1, 1)[1][0]))")
    assert worker("take(it, 5)") == "b'early'"
    talk(client, worker)
    assert broker.status()["bytes"] == 15


def test_a_program_s_standard_streams_can_be_a_connection(broker):
    client, server = broker.connection()
    server.begin("os.dup2(it.fileno(), 0), os.dup2(0, 1), os.execlp('sed', 'sed', 's/a/b/')")
    client("it.send(b'banana'), it.shutdown(socket.SHUT_WR)")
    assert client("take(it, 99)") == "b'bbnana'"
    assert broker.status()["bytes"] == 12


@pytest.mark.root
@pytest.mark.parametrize(("options", "carried"), [([], 0), (["--open"], 10)])
def test_another_user_needs_the_token_or_an_open_broker(stage, options, carried):
    library = shutil.copy(LIBRARY, stage.path)
    with Broker(*options) as broker:
        client, server = broker.connection()
        variables = {"LD_PRELOAD": library, "OFFPATH_SOCKET_BROKER": broker.address}
        outsider = Program(broker, env=variables)
        for program in (server, outsider):
            assert program("__import__('encodings.idna') and 1") == "1"
            assert program(f"os.setuid({NOBODY['user']})") == "None"
        outsider.connect_to(client)
        talk(outsider, client)
        assert broker.status()["bytes"] == carried
        is_mapped = "memfd:offpath" in Path(f"/proc/{outsider.process.pid}/maps").read_text()
        assert is_mapped == bool(carried)

        client.connect_to(server)
        talk(client, server)
        assert broker.status()["bytes"] == carried + 10


@pytest.mark.root
def test_ends_in_different_namespaces_are_not_paired(tmp_path):
    with Broker(address=tmp_path / "broker") as broker:
        alone = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        client, server = (broker.program(alone, env=installation.environment()) for _ in range(2))
        plain_server, plain_client = (
            Program(broker, ["nsenter", f"--net=/proc/{it('os.getpid()')}/ns/net"])
            for it in (client, server)
        )
        for listener, dialler in ((plain_server, client), (server, plain_client)):
            listener("(listener := socket.create_server(('127.0.0.1', 80)))")
            dialler("(it := dial(80, 5000))")
            listener("(it := listener.accept()[0])")
        assert broker.status()["connections"] == 0
        talk(client, plain_server)
        talk(server, plain_client)
