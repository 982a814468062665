"""Compiled lambdas on `offpath-lambda serve`: answers, faults, fairness and swaps."""

import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import eventually
from lambda_servers import EXAMPLES, Caller, Daemon, Runtime, connect, run, source, write
from offpath import installation
from offpath.lab import lambdas
from offpath.targets import Local

pytestmark = pytest.mark.lambdas

BAD_NETWORK = ["--loss=0.1", "--duplicate=0.1", "--reorder=0.3"]
TRAPPED, OUT_OF_CYCLES, OUT_OF_BOUNDS = 5, 6, 10

COUNTER = """
static uint64_t runs;
if (data->payload.size) runs++; else reply_number(data, runs);
"""
UNRULY = """
static uint64_t runs;
runs++;
volatile uint8_t on_the_stack[2048];
on_the_stack[data->payload.size] = 1;
if (bytes_equal(data->payload, BYTES("loop"))) while (on_the_stack[4]) {}
if (bytes_equal(data->payload, BYTES("trap"))) __builtin_trap();
if (bytes_equal(data->payload, BYTES("read"))) return *(volatile int *)0x7ffffff0;
if (bytes_equal(data->payload, BYTES("write"))) *(volatile int *)0xfffffff0 = 1;
reply_number(data, runs);
"""
#: A million steps for each byte of its request.
BUSY = "for (volatile size_t i = 0; i < data->payload.size * 1000000; i++) {}"


@pytest.fixture
def target(tmp_path):
    with Local(tmp_path / "target") as target:
        yield target


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, memcached):
    folder = tmp_path_factory.mktemp("lambdas")
    functions = {
        name: {"lambda": str(EXAMPLES / f"{name}.c"), "match": {"id": id_}}
        for name, id_ in {"web": 0, **lambdas.IDS}.items()
    }
    for name in ("kv_get", "kv_set"):
        functions[name]["services"] = {"memcached": memcached}
    counter = source(folder / "counter.c", COUNTER, prelude="")
    functions["once"] = {"lambda": counter}
    functions["repeatable"] = {"lambda": counter, "idempotent": True}
    functions["unruly"] = {"lambda": source(folder / "unruly.c", UNRULY), "cycles": 1_000_000}
    with Runtime(write(folder, functions)) as runtime:
        yield runtime


@pytest.fixture
def through_relay(runtime, target):
    """Makes calls over a bad network, and checks every reply."""
    with Daemon("relay", runtime.address, *BAD_NETWORK) as relay:

        def make(calls, count, in_flight):
            file, server = lambdas.write_calls(target, "calls", calls), relay.address
            report = lambdas.Server(server, "udp").load(
                target, file, count=count, in_flight=in_flight
            )
            assert report.checked == count
            return report

        yield make


def test_the_three_workloads_survive_loss_and_reordering(through_relay):
    values = {b"udp%d" % size: random.Random(size).randbytes(size) for size in (1, 1400, 20_000)}
    assert through_relay(lambdas.web_calls(), count=300, in_flight=32).retries > 0
    assert through_relay(lambdas.kv_calls(values), count=18, in_flight=1).retries > 0
    images = [lambdas.grey_call(pixels, seed=pixels) for pixels in (0, 1, 361, 256 * 256)]
    assert through_relay(images, count=8, in_flight=8).retries > 0


def test_only_a_lambda_that_allows_it_runs_twice(runtime, through_relay):
    for name in ("once", "repeatable"):
        calls = [lambdas.Call(runtime.id(name), "", b"+" * size, b"") for size in (1, 5000)]
        through_relay(calls, count=200, in_flight=32)
    assert runtime.call("once") == b"200"
    assert int(runtime.call("repeatable")) > 200


def test_a_lambda_that_loops_traps_or_strays_fails_only_its_own_request(runtime):
    faults = {
        b"loop": OUT_OF_CYCLES,
        b"trap": TRAPPED,
        b"read": OUT_OF_BOUNDS,
        b"write": OUT_OF_BOUNDS,
    }
    caller, unruly, page = Caller(runtime.address), runtime.id("unruly"), lambdas.web_calls()[0]
    # Often enough to use up the stack, if a fault left any of it taken.
    for turn, (request, code) in enumerate([*faults.items()] * 50, start=1):
        for call in ((unruly, request), (page.id, page.request), (unruly, b"")):
            caller.send(*call)
        assert [it[2] for it in caller.drain()] == [code, page.reply, b"%d" % (2 * turn)]
    counted = runtime.page().sum("lambda_requests_total", function="unruly", outcome="trapped")
    assert counted == 50
    assert "reached its limit of `cycles`" in runtime.call("unruly", "loop")


@pytest.mark.quiet
@pytest.mark.parametrize(
    ("scheduler", "weight", "share"),
    [("wfq", 1, 1 / 2), ("wlbvt", 1, 1 / 2), ("wfq", 3, 3 / 4), ("rr", 1, 2 / 3)],
)
def test_a_tenant_with_twice_the_cost_gets_its_share_of_time(tmp_path, scheduler, weight, share):
    """Round robin shows what would happen to it otherwise."""
    busy, tenants = source(tmp_path / "busy.c", BUSY), {"cheap": {}, "dear": {"weight": weight}}
    functions = {name: {"lambda": busy, "tenant": name} for name in tenants}
    manifest = write(tmp_path, functions, tenants=tenants, lambdas={"scheduler": scheduler})
    with Runtime(manifest) as runtime:
        caller = Caller(runtime.address)
        for _ in range(32):
            caller.send(runtime.id("cheap"), b"1")
            caller.send(runtime.id("dear"), b"12")
        for _ in range(600):
            caller.send(*caller.receive()[:2])
        page = runtime.page()

    def of(metric):
        return [page.sum(f"lambda_{metric}_total", tenant=name) for name in tenants]

    cycles, requests, seconds = of("cycles"), of("requests"), of("seconds")
    assert cycles[1] / requests[1] == pytest.approx(2 * cycles[0] / requests[0], rel=0.01)
    assert scheduler == "rr" or seconds[1] / sum(seconds) == pytest.approx(share, abs=0.05)
    # The work done, which the scheduler never sees. Other processes take some of a tenant's time.
    assert cycles[1] / sum(cycles) == pytest.approx(share, abs=0.1)


def test_a_swap_under_load_drops_nothing(tmp_path, target):
    functions = lambdas.web(target, 6)
    versions = [{"web": {**it, "match": {"id": 0}}} for it in functions.values()]
    with Runtime(write(tmp_path, versions[0])) as runtime, ThreadPoolExecutor() as pool:
        caller, replies = Caller(runtime.address), []

        def swap_each():
            for number, version in enumerate(versions[1:]):
                eventually(lambda n=number: replies and b"%04d" % n in replies[-1])
                write(tmp_path, version)
                assert runtime.swap()["event"] == "swapped"

        for _ in range(64):
            caller.send(0)
        swaps = pool.submit(swap_each)
        while not swaps.done():
            replies.append(caller.receive()[2])
            caller.send(0)
        swaps.result()
        caller.send(0)
        replies += [it[2] for it in caller.drain()]
        assert runtime.page().sum("lambda_requests_total", outcome="ok") == len(replies)
    assert set(replies) == {it.reply for it in lambdas.web_calls(6)[:6]}
    assert replies == sorted(replies)


@pytest.mark.quiet
def test_a_swap_drops_nothing_of_a_flood_on_a_dpdk_port(tmp_path, target):
    web, port = lambdas.web(target)["web0"], lambdas.memif(target, "swap")
    calls = lambdas.write_calls(target, "calls", lambdas.web_calls())
    with Runtime(write(tmp_path, {"web": web}), "--port", port, listen=lambdas.STATION) as runtime:
        command = lambdas.Server(runtime.address, port).client(calls, flood=True, in_flight=256)
        environment, swaps = installation.environment(), 0
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as flood:
            eventually(lambda: runtime.page().sum("lambda_requests_total"))
            while flood.poll() is None:
                swaps += 1
                # Another limit makes it another lambda.
                write(tmp_path, {"web": {**web, "cycles": 10_000 + swaps}})
                assert runtime.swap()["event"] == "swapped"
            assert flood.returncode == 0
            report = lambdas.Report.read(flood.stdout.read())
        assert swaps > 1
        assert runtime.page().sum("lambda_requests_total") == report.checked
    assert not Path(port.partition(":")[2]).exists()


def test_a_swap_replaces_only_what_has_changed_or_else_nothing(tmp_path):
    file = tmp_path / "edited.c"
    functions = {
        "kept": {"lambda": source(tmp_path / "kept.c", COUNTER)},
        "edited": {"lambda": source(file, COUNTER)},
        "removed": {"lambda": "kept.c"},
    }
    with Runtime(write(tmp_path, functions)) as runtime:
        assert [runtime.call(name, "+") for name in functions] == [b""] * 3
        source(file, "no such statement;")
        assert "edited.c:5:1: error" in runtime.swap()["error"]
        source(file, COUNTER + 'reply_text(data, "!");')
        write(tmp_path, functions, lambdas={"listen": "127.0.0.1:0", "host": runtime.address})
        assert "only with a restart" in runtime.swap()["error"]
        assert runtime.call("edited") == b"1"

        functions["added"] = functions.pop("removed")
        write(tmp_path, functions)
        assert runtime.swap()["lambdas"].keys() == functions.keys()
        assert [runtime.call(name) for name in functions] == [b"1", b"0!", b"0"]
        assert "no lambda has that ID" in runtime.call("removed")


def test_unmatched_datagrams_reach_the_host(tmp_path):
    manifest = write(tmp_path, {"web": {"lambda": str(EXAMPLES / "web.c")}})
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as host:
        host.bind(("127.0.0.1", 0))
        host.settimeout(20)
        flag = f"--host=127.0.0.1:{host.getsockname()[1]}"
        with Runtime(manifest, flag) as runtime, connect(runtime.address) as client:
            assert runtime.call("web").startswith(b"Hello")
            client.send(b"for the host")
            datagram, flow = host.recvfrom(100)
            host.sendto(datagram.upper(), flow)
            assert client.recv(100) == b"FOR THE HOST"


def test_call_takes_a_request_up_to_the_limit(runtime):
    call = ["call", runtime.address, runtime.id("grey"), "--file=-", "--timeout=30s"]
    assert run(*call, input=b"\xff" * (4 << 20)).stdout == b"\xff" * (1 << 20)
    refused = run(*call, input=bytes((4 << 20) + 1))
    assert (refused.returncode, refused.stderr) == (2, b"offpath: a request has at most 4 MiB\n")
    assert "status 404" in runtime.call("0", "no such page")


@pytest.mark.parametrize(
    ("function", "flags", "message"),
    [
        ({"command": ["true"]}, [], "no function is a lambda"),
        ({"lambda": "absent.c"}, [], "absent.c"),
        ({"lambda": "broken.c"}, [], "broken.c:5:1: error"),
        ({"lambda": "app.toml"}, [], "not WebAssembly"),
        ({"lambda": "sound.c", "entry": "other"}, [], "it has: sound"),
        ({"lambda": "sound.c"}, ["--port=memif:socket"], "lambdas.listen: must be given"),
        ({"lambda": "sound.c"}, ["--port=pigeon", "--listen=127.0.0.1:9"], "pigeon"),
        ({"lambda": "sound.c"}, ["--host=memif:socket"], "lambdas.host: must be an address"),
        ({"lambda": "sound.c"}, ["--listen=[::1]:0"], "IPv4"),
    ],
)
def test_bad_input_is_explained(tmp_path, function, flags, message):
    source(tmp_path / "sound.c", "")
    source(tmp_path / "broken.c", "no such statement;")
    done = run("serve", write(tmp_path, {"f": function}), *flags, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


def test_an_address_is_not_served_twice_or_passed_to_itself(tmp_path, runtime):
    manifest = write(tmp_path, {"web": {"lambda": str(EXAMPLES / "web.c")}})
    for arguments, code, message in [
        (["serve", manifest], 1, f"cannot listen on UDP {runtime.address}"),
        (["serve", manifest, "--host", runtime.address], 2, "is the runtime itself"),
        (["relay", runtime.address], 2, "is the relay itself"),
    ]:
        done = run(*arguments, "--listen", runtime.address, text=True)
        assert (done.returncode, message in done.stderr) == (code, True), done.stderr
