"""hetero-socket's command and broker. `test_socket_differential` has the socket calls."""

import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from brokers import ENOUGH, PATIENT, PROGRAM, Broker, Program, talk
from harness import NOBODY, eventually, offpath
from metrics import Page
from offpath import installation

KIB, MIB = 1 << 10, 1 << 20
LIBRARY = installation.binaries() / "liboffpath_socket.so"


@pytest.fixture
def broker():
    with Broker("--stall=1h") as broker:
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
        assert json.loads(run("status", env=environment).stdout)["connections"] == 1
        stranger.connect_to(server, is_fast=False)
    for each in (environment, elsewhere):
        eventually(lambda each=each: "no broker answers" in run("status", env=each).stderr)


def test_exec_becomes_the_command(tmp_path):
    environment = {"OFFPATH_STATE_DIR": str(tmp_path), "LD_PRELOAD": "libm.so.6"}
    script = 'printf "%s|" "$@" "$LD_PRELOAD"; cat; grep SigIgn /proc/self/status; exit 7'
    words = ["--help", "a b", "--", "$HOME"]
    done = offpath("exec", "sh", "-c", script, "sh", *words, env=environment, input="in|")
    *printed, ignored = done.stdout.split("|")
    assert (done.returncode, printed) == (7, [*words, f"libm.so.6:{LIBRARY}", "in"])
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
        client.connect_to(server, is_fast=False)
        with Broker(address=address) as second:
            client.connect_to(server)
            assert second.carries(client, server) == 10
            second.process.terminate()
            assert (second.process.wait(), address.exists()) == (0, False)


def test_a_stopped_broker_delays_nobody(broker):
    client, server = broker.connection()
    broker.process.send_signal(signal.SIGSTOP)
    talk(client, server)
    client.connect_to(server, is_fast=False)
    client("it.close()")
    assert server("it.recv(1)") == "b''"
    done = run("exec", "--broker", broker.address, "--", "echo", "ran", timeout=4)
    assert (done.stdout, "connections stay on the kernel" in done.stderr) == ("ran\n", True)
    broker.process.send_signal(signal.SIGCONT)
    client.connect_to(server)


def test_a_short_connection_asks_nothing_of_the_broker(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as broker, ExitStack() as cleanup:
        server = Program(cleanup)
        broker.bind(address := str(tmp_path / "broker"))
        broker.listen()
        variables = {"LD_PRELOAD": str(LIBRARY), "OFFPATH_SOCKET_BROKER": address}
        client, port = Program(cleanup, env=variables), server.listen()
        for _ in range(50):
            client(f"(it := dial({port}))"), server("(it := listener.accept()[0])")
            talk(client, server)
        assert select.select([broker], [], [], 0)[0] == []
        client.warm_up(server, is_fast=False)
        assert select.select([broker], [], [], 0)[0] == [broker]


def test_a_connection_that_is_not_read_returns_with_its_bytes_and_comes_back():
    with Broker() as broker:
        client, server = broker.connection()
        client("it.send(b'unread')")
        eventually(lambda: broker.status()["connections"] == 0)
        assert server("take(it, 6)") == "b'unread'"
        client.warm_up(server)
        assert broker.status()["connections"] == 1


def test_a_program_with_address_sanitizer_runs(broker, tmp_path):
    build = ["cc", "-fsanitize=address", "-xc", "-", "-o", tmp_path / "checked"]
    subprocess.run(build, input="int main(void) { return 7; }", text=True, check=True)
    assert subprocess.call([*broker.prefix, tmp_path / "checked"]) == 7


def test_only_allowed_ports_are_fast():
    with ExitStack() as cleanup:
        # The ports must be known before the broker starts, so the server finds it later.
        address = f"@offpath-test-{os.getpid()}"
        variables = {"LD_PRELOAD": str(LIBRARY), "OFFPATH_SOCKET_BROKER": address}
        allowed, barred = (Program(cleanup, env=variables) for _ in range(2))
        ports = {server: server.listen() for server in (allowed, barred)}
        broker = cleanup.enter_context(Broker("--allow", f"1-2,{ports[allowed]}", address=address))
        client = broker.program()
        for server in barred, allowed:
            client.connect_to(server, ports[server], is_fast=server is allowed)


def test_prometheus_can_read_the_counts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with Broker("--metrics", address) as broker:
        talk(*broker.connection())
        page, carried = Page(f"http://{address}/metrics"), broker.status()["bytes"]
    assert (page.sum("socket_connections"), page.sum("socket_written_bytes_total")) == (1, carried)
    check = [installation.which("promtool"), "check", "metrics"]
    subprocess.run(check, input=page.text, text=True, check=True)


def test_connections_beyond_the_limit_are_plain_until_one_ends():
    with Broker("--connections", 1) as broker:
        first, second = broker.connection(), broker.connection(is_fast=False)
        assert broker.status()["overflows"] >= 2
        for program in first:
            program.kill()
        second[0].warm_up(second[1])


def test_the_arena_is_lent_within_quotas_and_comes_back_from_the_dead():
    with Broker("--arena", "3MiB", "--quota", "2MiB", "--stall=1h") as broker:
        connections = [broker.connection() for _ in range(3)]
        filled = [int(client("fill(it)")) for client, _ in connections]
        # The warm-up has used a little of each one's first block.
        held = [round(it / KIB - 64) * KIB for it in filled]
        assert (held, broker.status()["lent"]) == ([2 * MIB, MIB, 0], 3 * MIB)

        starved, reader = connections[2]
        starved.begin(f"it.sendall(bytes({MIB}))")
        assert reader(f"len(take(it, {MIB + filled[2]}))") == str(MIB + filled[2])
        assert starved.result() == "None"

        for program in connections[0]:
            program.kill()
        assert broker.status()["lent"] == MIB
        assert int(starved("fill(it)")) > 2 * MIB
        for program in (*connections[1], *connections[2]):
            program.kill()
        assert broker.status()["memory"] < 64 * KIB


def test_a_thousand_idle_connections_hold_little_and_never_wake(broker):
    # Each program has 1,024 numbers, and the library must leave it all of them.
    client, server = (broker.program(["prlimit", "--nofile=1024:4096"]) for _ in range(2))
    port = server.listen()
    assert client(f"len(ends := [dial({port}) for _ in range(1000)])") == "1000"
    assert server("len(ends := [listener.accept()[0] for _ in range(1000)])") == "1000"
    server.begin("all(map(follow, ends))")
    assert (client(f"all(lead(it, {PATIENT}) for it in ends)"), server.result()) == ("True",) * 2
    before = broker.status()["bytes"]
    server.begin(f"any(end.sendall(take(end, {MIB})) for end in ends)")
    echoes = f"(end.sendall(word) or take(end, {MIB}) == word for end in ends)"
    assert client(f"(word := os.urandom({MIB})) and sum({echoes})") == "1000"
    assert server.result() == "False"
    status = broker.status()
    assert (status["connections"], status["bytes"] - before) == (1000, 2000 * MIB)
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
    first("[it.send(b'.') and select.select([], [], [], 0.001) for _ in range(200)]")
    first("it.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1]) + bytes(7))")
    first.kill()
    assert stranger(f"bool(it := dial({port}, {source}))") == "True"
    assert server("len([it := listener.accept()[0] for _ in range(2)])") == "2"
    server.warm_up(stranger, is_fast=False)


def test_a_forked_child_s_connection_is_fast_once_its_parent_has_let_go(broker):
    client, server = broker.program(), broker.program()
    client(f"(it := dial({server.listen()}))"), server("(it := listener.accept()[0])")
    server("os.fork() or (follow(it), follow(it), os._exit(0))")
    assert client(f"lead(it, {ENOUGH})") == "False"
    server("it.close()")
    assert client(f"lead(it, {PATIENT})") == "True"


def test_a_program_s_standard_streams_can_be_a_connection(broker):
    client, server = broker.connection()
    client("it.send(b'banana')")
    server.begin("os.dup2(it.fileno(), 0), os.dup2(0, 1), os.execlp('sed', 'sed', 's/a/b/')")
    client("it.shutdown(socket.SHUT_WR)")
    assert client("take(it, 99)") == "b'bbnana'"


@pytest.mark.root
@pytest.mark.parametrize(("options", "is_fast"), [([], False), (["--open"], True)])
def test_another_user_needs_the_token_or_an_open_broker(stage, options, is_fast):
    library = shutil.copy(LIBRARY, stage.path)
    with Broker(*options) as broker:
        client, server = broker.connection()
        variables = {"LD_PRELOAD": library, "OFFPATH_SOCKET_BROKER": broker.address}
        outsider = Program(broker, env=variables)
        for program in (server, outsider):
            assert program("__import__('encodings.idna') and 1") == "1"
            assert program(f"os.setuid({NOBODY['user']})") == "None"
        outsider.connect_to(client, is_fast=is_fast)
        is_mapped = "memfd:offpath" in Path(f"/proc/{outsider.process.pid}/maps").read_text()
        assert is_mapped == is_fast
        client.connect_to(server)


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
        client.warm_up(plain_server, is_fast=False)
        server.warm_up(plain_client, is_fast=False)
        talk(client, plain_server)
