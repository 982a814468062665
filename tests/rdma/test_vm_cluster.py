"""Apps on x86 hosts, arm64 DPUs and Soft-RoCE."""

import http.client
import json
import mmap
import re
import secrets
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from urllib.parse import urlencode

import pytest

from example_apps import ORDER, grey, page, total
from harness import ROOT, eventually
from offpath import apps, installation
from offpath.base.errors import OffpathError, UsageError
from offpath.targets import Place
from offpath.targets.vm.job import Job

pytestmark = [pytest.mark.guests, pytest.mark.timeout(400)]

#: Far above the route's deadline, so a request that is still open by then hangs.
HANG_S = 40
RECOVERY_S = 120


@pytest.fixture
def vm(rdma_guests):
    """Stops what a test has deployed."""
    yield rdma_guests
    for name, app in list(rdma_guests.apps.items()):
        for part in app.parts.values():
            lines = [line for line in part.output().splitlines() if not line.startswith("ran ")]
            print(f"{name} on {part.guest.name}:", *lines[-40:], sep="\n  ")
        rdma_guests.stop(name)


def example(name, **network):
    manifest = apps.check(installation.example(name))
    manifest["network"] |= network
    return manifest


def assert_idle(app):
    def is_idle():
        status = app.status()
        return status["ready"] and {pool["in_use"] for pool in status["pools"]} == {0}

    eventually(is_idle, RECOVERY_S)


def holds(window, text):
    with mmap.mmap(window.fd, window.size) as memory:
        return memory.find(text.encode()) >= 0


def test_boutique_answers_through_arm64_engines_and_payloads_land_in_host_memory(vm):
    url, app = vm.deploy("shop", example("boutique")).url, vm.apps["shop"]
    # No function copies this header, so only the NIC of the frontend's DPU can have written it.
    marker = secrets.token_hex()
    headers = {"Cookie": "shop_session-id=1", "X-Marker": marker}
    assert vm.fetch(f"{url}/", headers).body.count(b"<article") == 12
    assert vm.fetch(f"{url}/cart", headers, "product_id=PEN&quantity=1").status == 303
    receipt = vm.fetch(f"{url}/cart/checkout", headers, urlencode(ORDER))
    assert total(receipt.body.decode()) == "$48.50"
    # A reply may be built in its request's buffer, so it lies beyond the end of any short one.
    padded = {"X-Padding": "-" * 8000, "X-Marker": marker}
    assert vm.fetch(f"{url}/setCurrency", padded, "currency_code=EUR").status == 303
    assert [holds(app.windows[node, "boutique"], marker) for node in (0, 1)] == [True, False]

    machines = {part.guest.name: part.guest.shell("uname -m") for part in app.parts.values()}
    found = Counter((it["role"], machines[it["guest"]].strip()) for it in app.status()["processes"])
    assert found == {
        ("engine", "aarch64"): 2,
        ("agent", "x86_64"): 2,
        ("function", "x86_64"): 10,
        ("gateway", "x86_64"): 1,
    }
    for place in (None, Place(0, "dpu"), Place(1, "dpu")):
        assert "type RC state RTS" in vm.cluster.guest(place).shell("rdma resource show qp")
    assert_idle(app)

    key = app.keys[None]
    for part in app.parts.values():
        seen = part.guest.attempt("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ")[1]
        assert "offpathd" in seen
        assert key not in seen + part.output()
    assert key not in vm.cluster.guest(Place(0)).shell("cat /run/guest/jobs/*/*")


@pytest.mark.full
def test_lambdas_answer_from_the_arm64_guest_over_rdma(vm):
    manifest = example("lambda")
    manifest["tenants"]["demo"]["buffer_size"] = "64 KiB"
    url, app = vm.deploy("lambdas", manifest).url, vm.apps["lambdas"]
    assert vm.fetch(f"{url}/page?2").body.decode() == page(2)
    image = secrets.token_hex(20_000)
    assert vm.fetch(f"{url}/grey", {}, image).body == grey(image.encode())
    [runtime] = [it for it in app.status()["processes"] if it["role"] == "lambdas"]
    dpu = vm.cluster.guest(Place(0, "dpu"))
    assert (runtime["guest"], dpu.shell("uname -m").strip()) == (dpu.name, "aarch64")
    assert_idle(app)


@pytest.mark.parametrize(
    "network",
    [
        {"mode": "on-path"},
        {"transfer": "write-lock"},
        {"cores": 3},
        *(
            pytest.param({"transfer": it}, marks=pytest.mark.full)
            for it in ("send", "write-copy", "write-copy-cold")
        ),
    ],
    ids=lambda network: "{}={}".format(*next(iter(network.items()))),
)
def test_every_variant_carries_payloads_intact(vm, network):
    url = vm.deploy("echo", example("echo", **network)).url
    for size in (1, 4095, 4096, 4097, 30000):
        body = secrets.token_hex(size)[:size]
        reply = vm.fetch(f"{url}/echo", form=body)
        assert (reply.status, reply.body.decode()) == (200, body)
    assert holds(vm.apps["echo"].windows[0, "echo"], body)
    assert_idle(vm.apps["echo"])


@pytest.mark.full
def test_gateway_workers_come_and_go_on_verbs_and_no_connection_notices(vm, tmp_path):
    def manifest(**workers):
        echo = example("echo")
        echo["gateway"]["workers"] = {"max": 2, "add_above": 100, **workers}
        return echo

    def reload(**workers):
        (tmp_path / "app.toml").write_text(apps.as_toml(manifest(**workers)))
        app.reload(tmp_path / "app.toml")

    address, app = vm.deploy("echo", manifest(retire_below=0)).address, vm.apps["echo"]
    connections = [http.client.HTTPConnection(address, timeout=HANG_S) for _ in range(8)]

    def ask_until(probe):
        def ask():
            for _ in range(5):
                for number, connection in enumerate(connections):
                    connection.request("GET", f"/echo?{number}")
                for number, connection in enumerate(connections):
                    assert connection.getresponse().read() == b"%d" % number
            return probe()

        eventually(ask, RECOVERY_S)
        return [connection.sock for connection in connections]

    def second_has_sent():
        page = app.parts[None].ask(["metrics"])[1]
        return re.search(r'sent_messages_total\{node="ingress.2".*\} [1-9]', page)

    sockets = ask_until(lambda: True)
    reload(min=2, retire_below=0)
    assert ask_until(second_has_sent) == sockets
    reload(retire_below=50)
    assert ask_until(lambda: "gateway.2" not in str(app.status()["processes"])) == sockets
    for connection in connections:
        connection.close()
    assert_idle(app)


@pytest.mark.full
def test_the_python_example_runs_on_the_hosts(vm):
    service = vm.deploy("words", example("python"))
    assert vm.fetch(f"{service.url}/count", form="one two\nthree").body == b"3\n"
    assert vm.cpu_seconds(service.pids["function"]) > 0


def test_the_guests_clocks_keep_time(vm):
    for place in (None, Place(0), Place(0, "dpu")):
        guest = vm.cluster.guest(place)
        guest.shell("true")
        began = time.monotonic()
        guest.shell("sleep 1")
        assert time.monotonic() - began > 0.99


def test_a_program_runs_at_any_place(vm):
    server, client = Place(1, "dpu"), Place(0)
    address = vm.reserve_address(server)
    host, port = address.split(":")
    pingpong = ["ibv_rc_pingpong", "--gid-idx=1", "--events", "--iters=9", f"--port={port}"]
    vm.start("server", pingpong, listens_on=address, place=server)
    vm.start("client", [*pingpong, host], place=client)
    assert vm.await_output("client", r"(\d+) iters") == "9"
    vm.start("load", ["offpath-load", "--help"], place=server)
    assert vm.await_output("load", "(Usage)")
    vm.start("absent", ["no-such-program"], place=client)
    with pytest.raises(OffpathError, match=r"(?s)ended before.*no-such-program: not found"):
        vm.await_output("absent", "(anything)")


def echoes(tenants, **tenant):
    names = [f"t{number}" for number in range(tenants)]
    return {
        "tenants": dict.fromkeys(names, tenant),
        "functions": {name: {"tenant": name, "command": ["offpath-echo"]} for name in names},
    }


@pytest.mark.parametrize(
    ("manifest", "kind", "message"),
    [
        (echoes(13), OffpathError, "no window left for tenant t.*use fewer tenants"),
        (echoes(1, buffers=8192), OffpathError, "takes 258 MiB.*holds 126 MiB; lower"),
        (echoes(1) | {"network": {"channel": "socket"}}, UsageError, "channel: cannot join"),
    ],
)
def test_an_app_that_does_not_fit_is_refused_and_takes_nothing(vm, manifest, kind, message):
    with pytest.raises(kind, match=message):
        vm.deploy("big", manifest)
    assert {window.tenant for windows in vm.cluster.windows for window in windows} == {None}


LEDGER = {
    "nodes": ["worker1", "worker2"],
    "tenants": {"ledger": {"buffers": 256}},
    "functions": {
        name: {
            "node": node,
            "command": ["python3", str(ROOT / "tests/support/functions/ledger.py"), name],
        }
        for name, node in [("front", "worker1"), ("back", "worker2")]
    },
    "routes": [{"path": "/", "function": "front", "deadline": "8s"}],
}


class Load:
    """Clients whose every request is unique, and spans several packets."""

    def __init__(self, address):
        self.address, self.stop = address, threading.Event()
        self.statuses, self.faults = {}, []
        #: When each client's latest answered request began.
        self.good = dict.fromkeys(range(4), 0.0)

    def ask(self, connection, number):
        for turn in count():
            if self.stop.is_set():
                return
            name, began = f"r{number}-{turn}", time.monotonic()
            body = f"{name} " * 1000
            connection.request("POST", "/", body)
            response = connection.getresponse()
            text, self.statuses[name] = response.read().decode(), response.status
            if response.status == 200:
                assert text == body.upper(), f"{name} got another's reply"
                self.good[number] = began
            else:
                assert response.status in {502, 503, 504}, text
                self.stop.wait(0.1)

    def client(self, number):
        with closing(http.client.HTTPConnection(self.address, timeout=HANG_S)) as connection:
            try:
                self.ask(connection, number)
            except Exception as error:
                self.faults.append(repr(error))

    @contextmanager
    def running(self):
        threads = [threading.Thread(target=self.client, args=[number]) for number in self.good]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self.stop.set()
            for thread in threads:
                thread.join()
        assert self.faults == []

    def await_service(self):
        """Until each client has had answers to several requests that it made from now on."""
        for _ in range(5):
            since = time.monotonic()
            eventually(lambda t=since: self.faults or min(self.good.values()) > t, RECOVERY_S)
        assert self.faults == []


def cut_the_link(dpu, app, load):
    dpu.set_link("fabric", False)
    cut = time.monotonic()
    try:
        time.sleep(5)
        assert max(load.good.values()) < cut, "requests got past the cut"
    finally:
        dpu.set_link("fabric", True)


def break_a_queue_pair(dpu, app, load):
    def connected():
        return set(re.findall(r"lqpn (\d+).* RC state RTS", dpu.shell("rdma resource show qp")))

    def engine():
        processes = eventually(lambda: [it for it in app.status()["processes"] if is_ours(it)])
        return processes[0]["pid"]

    def is_ours(process):
        return process["guest"] == dpu.name

    before, pid = connected(), engine()
    dpu.shell(f"kill -USR1 {pid}")
    eventually(lambda: (now := connected()) != before and len(now) >= len(before), RECOVERY_S)
    assert engine() == pid


def reboot(dpu, app, load):
    app.set_weight("ledger", 7)
    boot = dpu.shell("cat /proc/sys/kernel/random/boot_id")
    dpu.reset()
    assert dpu.shell("cat /proc/sys/kernel/random/boot_id") != boot
    load.await_service()
    status = app.parts[Place(1, "dpu")].beside(["offpathd", "status"], HANG_S)[1]
    assert json.loads(status)["weights"] == {"ledger": 7}


@pytest.mark.parametrize(
    "fault",
    [
        break_a_queue_pair,
        *(pytest.param(it, marks=pytest.mark.full) for it in (cut_the_link, reboot)),
    ],
)
def test_it_recovers_unaided_and_runs_nothing_twice(vm, fault):
    service, app = vm.deploy("ledger", LEDGER), vm.apps["ledger"]
    with Load(service.address).running() as load:
        load.await_service()
        fault(vm.cluster.guest(Place(1, "dpu")), app, load)
        load.await_service()
    assert_idle(app)

    print(Counter(load.statuses.values()))
    answered = {name for name, status in load.statuses.items() if status == 200}
    for node, function in enumerate(LEDGER["functions"]):
        runs = Counter(re.findall(rf"ran {function} (\S+)", app.parts[Place(node)].output()))
        assert set(runs.values()) == {1}
        assert answered <= set(runs) <= set(load.statuses)


ADD_DEVICE = "rdma link add rxe0 type rxe netdev fabric"
ADDRESS = "10.1.0.2/24 dev fabric"
UNPRIVILEGED = "capsh --drop=cap_ipc_lock --shell=/bin/sh -- -c"


@pytest.mark.parametrize(
    ("damage", "wrapper", "repair", "cause", "cure"),
    [
        ("rdma link delete rxe0", "sh -c", ADD_DEVICE, "no RDMA device", "rdma link add"),
        ("ip link set fabric down", "sh -c", "ip link set fabric up", "down", "ip link set"),
        (f"ip addr del {ADDRESS}", "sh -c", f"ip addr add {ADDRESS}", "link-local", "address"),
        ("true", f"ulimit -l 64; {UNPRIVILEGED}", "true", "64 KiB", "ulimit -l"),
    ],
    ids=["no device", "port down", "link-local", "memory lock"],
)
def test_a_machine_that_cannot_do_rdma_says_why(vm, damage, wrapper, repair, cause, cure):
    guest = vm.cluster.guest(Place(0))
    file = vm.write("alone.toml", apps.as_toml(example("echo", fabric="verbs")))
    command = ["sh", "-c", f"{wrapper} 'exec offpathd up {file}'"]
    guest.shell(damage)
    try:
        job = Job(guest, command, vm.cluster.logs / "alone.log")
        status = job.wait(60)
        job.stop()
    finally:
        guest.shell(repair)
    assert status == 1, job.output()
    assert re.fullmatch(rf"offpath: .*{cause}.*;.*{cure}.*\n", job.output())


@pytest.mark.parametrize(
    "place", [None, pytest.param(Place(0, "dpu"), marks=pytest.mark.full)], ids=["ingress", "dpu"]
)
def test_a_part_with_a_wrong_key_is_told_so_and_gets_nothing(vm, place):
    app = vm.prepare("echo", example("echo"))
    app.keys[place] = secrets.token_hex(32)
    app.start()
    eventually(lambda: re.search("cluster key.*; give", app.parts[place].output()), RECOVERY_S)
    assert not app.status()["ready"]
    assert "offpath: serving" not in app.parts[None].output() or (
        vm.fetch(f"{app.url}/echo", form="hello").status == 503
    )
