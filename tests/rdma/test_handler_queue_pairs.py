"""Handlers with queue pairs, on Soft-RoCE under two kernels. Each guest's peer is the other."""

import http.client
import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from harness import ROOT, eventually
from offpath import apps, installation
from offpath.targets import Place
from offpath.targets.jobs import await_output
from offpath.targets.vm.cluster import OUTSIDE_ADDRESS, fabric_address
from offpath.targets.vm.job import Job

pytestmark = pytest.mark.timeout(400)

PLACES = Place(0), Place(1)
STARTS = ["cold", "warm", "fork"]
PORT = 7481
TIME_LIMIT_S = 200

KEYED = ["env", f"OFFPATH_STORE_KEY={'5a' * 32}"]


class GuestApp:
    """A whole app in one guest, which answers on this machine."""

    def __init__(self, vm, place, file):
        self.guest, port = vm.cluster.guest(place), vm.cluster.new_port()
        self.address = vm.reserve_address()
        command = [*KEYED, "offpathd", "up", str(file), "--listen", f"{OUTSIDE_ADDRESS}:{port}"]
        self.job = Job(self.guest, command, vm.cluster.logs / f"app-{port}.log")
        self.guest.forward(self.address, port)

    def await_ready(self):
        await_output("the app", [self.job], "(offpath: serving)")

    def close(self):
        self.guest.stop_forwarding(self.address)
        self.job.stop()
        print(self.job.output())

    def request(self, path, body=None, method="POST"):
        with closing(http.client.HTTPConnection(self.address, timeout=TIME_LIMIT_S)) as connection:
            connection.request(method, path, body)
            response = connection.getresponse()
            response.body = response.read()
            return response

    def attempt(self, path, **arguments):
        return self.request(path, json.dumps(arguments))

    def ask(self, path, **arguments):
        response = self.attempt(path, **arguments)
        assert response.status == 200, response.body
        return json.loads(response.body)


def start_app(vm, place, name, functions):
    folder = vm.cluster.scratch / f"{name}-{place.node}"
    folder.mkdir()
    shutil.copy(ROOT / "tests/support/functions/handlers.py", folder)
    manifest = {
        "tenants": {"default": {"direct_rdma": True, "buffers": 64, "buffer_size": "128KiB"}},
        "functions": {name: {"handler": "handlers.main", **it} for name, it in functions.items()},
        "routes": [
            {"path": f"/{prefix}{it}/*", "function": it, "deadline": deadline}
            for it in functions
            for prefix, deadline in [("", f"{TIME_LIMIT_S}s"), ("brief/", "2s")]
        ],
    }
    (folder / "app.toml").write_text(apps.as_toml(manifest))
    return GuestApp(vm, place, folder / "app.toml")


def start_store(vm, place, port):
    command = [*KEYED, "python3", "-m", "offpath.function.store", "--port", str(port)]
    vm.start(f"store-{port}-{place.node}", command, place=place)
    return f"store-{port}-{place.node}"


def store_at(place, port=PORT):
    return f"{fabric_address(place)}:{port}"


def trace_file(vm):
    return vm.cluster.scratch / "trace/verbs.jsonl"


@pytest.fixture(scope="module")
def pair(rdma_guests):
    """An app in each guest, with a function for each way to start."""
    vm, found = rdma_guests, []
    trace_file(vm).parent.mkdir()
    with ExitStack() as cleanup:
        stores = [start_store(vm, place, PORT) for place in PLACES]
        for store in stores:
            cleanup.callback(vm.stop, store)
            vm.await_output(store, "(listening)")
        for place, other in itertools.permutations(PLACES):
            one = {"peers": [store_at(other)], "queue_pairs": 1, "spare": 1}
            scale = {"min": 0, "max": 1, "keep_warm": "10m"}
            functions = {it: {"start": it, "scale": scale, "rdma": one} for it in STARTS}
            if place == PLACES[0]:
                eight = one | {"queue_pairs": 8, "spare": 2}
                functions["eight"] = functions["fork"] | {"rdma": eight}
            else:
                functions["fork"]["volumes"] = [str(trace_file(vm).parent)]
                functions["fork"]["env"] = {"OFFPATH_VERBS_TRACE": str(trace_file(vm))}
            found.append(cleanup.enter_context(closing(start_app(vm, place, "pair", functions))))
        for app in found:
            app.await_ready()
        yield found


def test_each_start_moves_verified_data_by_read_write_and_send_under_two_kernels(pair):
    assert len({app.guest.shell("uname -r") for app in pair}) == 2

    def check(app, seed):
        chance, blocks = random.Random(seed), {}
        for at, start in zip(itertools.count(1, 32768), STARTS):
            blocks[at] = chance.randbytes(30000).hex()
            response = app.attempt(f"/{start}/put", data=blocks[at], at=at)
            assert (response.status, response.body) == (200, b"30000")
            assert response.headers["Offpath-Rdma"] == ("relayed" if start == "fork" else "direct")
        # Each reads what another process has written.
        for at, start in zip(blocks, STARTS[1:] + STARTS[:1], strict=True):
            assert app.ask(f"/{start}/get", length=30000, at=at) == [blocks[at]]
            for length in (0, 32768):
                data = chance.randbytes(length).hex()
                assert app.ask(f"/{start}/echo", data=data) == [data]
        assert "rxe0 refuses a forked child's sends, so INIT relays" in app.job.output()

    with ThreadPoolExecutor() as threads:
        list(threads.map(check, pair, itertools.count()))


def test_no_control_plane_verb_lies_between_fork_and_handler(pair, rdma_guests):
    stamps = [pair[1].ask("/fork/stamp") for _ in range(5)]
    calls = [json.loads(it) for it in trace_file(rdma_guests).read_text().split("\n")[:-1]]
    for stamp in stamps:
        before = {it["verb"] for it in calls if it["start_ns"] < stamp["forked"]}
        assert {"ibv_open_device", "ibv_reg_mr", "ibv_create_qp", "rdma_connect"} <= before
        assert not [
            it
            for it in calls
            if it["start_ns"] + it["wall_ns"] >= stamp["forked"] and it["start_ns"] <= stamp["read"]
        ]
    renewals = [it for it in calls if it["start_ns"] > stamps[0]["read"]]
    assert sum(it["verb"] == "ibv_create_qp" for it in renewals) >= len(stamps) - 1


@pytest.mark.full
def test_in_200_forks_over_8_queue_pairs_no_two_children_hold_the_same(pair):
    def hold(tag):
        return pair[0].ask("/eight/hold", tag=tag, crowd=8)

    with ThreadPoolExecutor(12) as threads:
        held = list(threads.map(hold, range(1, 201)))
    assert [it["heard"] for it in held] == [[4, tag] for tag in range(1, 201)]
    assert all(it["clean"] for it in held)
    assert (len({it["pid"] for it in held}), len({it["init"] for it in held})) == (200, 1)
    assert {it["id"] for it in held} == set(range(8))
    together = [
        (one, other)
        for one, other in itertools.combinations(held, 2)
        if one["began"] < other["ended"] and other["began"] < one["ended"]
    ]
    assert together
    assert all(a["id"] != b["id"] and a["number"] != b["number"] for a, b in together)


@pytest.mark.parametrize("guest", [0, 1])
def test_a_successor_sees_nothing_of_a_child_that_ended_or_was_killed_in_a_transfer(pair, guest):
    app = pair[guest]
    expected = {
        "id": 0,
        "stray": False,
        "clean": True,
        "init": app.ask("/fork/hold", tag=7)["init"],
    }
    assert expected.items() <= app.ask("/fork/look").items()
    assert b"was ended by signal 9" in app.attempt("/fork/die_in_transfer").body
    assert expected.items() <= app.ask("/fork/look").items()


@pytest.mark.parametrize("start", ["warm", "fork"])
def test_mistakes_get_errors_and_spoil_nothing_for_the_next_request(pair, start):
    expected = [
        "ValueError: 8 bytes at 32761 do not lie within the 32768 of the region",
        "ValueError: 8 bytes at 1048569 do not lie within the 1048576 of the peer's memory",
        "ValueError: -1 bytes",
        "ValueError: a region has 1 to",
        "ulimit -l",
        "failed: remote access error",
        "takes 64 requests at a time",
    ]
    for part, error in zip(expected, pair[0].ask(f"/{start}/misuse"), strict=True):
        assert part in error
    assert pair[0].attempt(f"/brief/{start}/listen").status == 504
    assert pair[0].ask(f"/{start}/echo", data="abcd") == ["abcd"]


def test_a_queue_pair_that_is_kept_past_its_request_is_refused(pair):
    assert pair[1].ask("/warm/reuse") == 8
    assert b"belongs to a request that has ended" in pair[1].attempt("/warm/reuse").body


@pytest.mark.full
def test_handlers_outlast_a_peer_that_comes_late_and_restarts(rdma_guests):
    vm, port = rdma_guests, PORT + 1
    peers = [store_at(PLACES[1], port), store_at(PLACES[0], port)]
    functions = {"two": {"start": "fork", "rdma": {"peers": [peers[0], str(port)]}}}
    with ExitStack() as cleanup:
        cleanup.callback(vm.stop, start_store(vm, PLACES[0], port))
        app = cleanup.enter_context(closing(start_app(vm, PLACES[0], "late", functions)))
        app.await_ready()
        for _ in range(2):
            reason = f"cannot connect to the RDMA peer {peers[0]}".encode()
            eventually(lambda it=reason: it in app.attempt("/brief/two/pairs").body, TIME_LIMIT_S)
            store = start_store(vm, PLACES[1], port)
            assert app.ask("/two/pairs") == peers
            app.ask("/two/put", data="ff", at=0, peer=1)
            assert [app.ask("/two/get", length=1, at=0, peer=it) for it in (0, 1)] == [
                ["00"],
                ["ff"],
            ]
            vm.stop(store)


@pytest.mark.full
def test_the_example_keeps_notes_and_echoes(rdma_guests):
    with closing(GuestApp(rdma_guests, PLACES[0], installation.example("swift"))) as app:
        app.await_ready()
        assert app.request("/notes/7", "é".encode(), "PUT").status == 204
        assert app.request("/notes/7", method="GET").body == "é".encode()
        assert app.request("/notes/256", method="GET").status == 404
        assert app.request("/notes/7", bytes(4095), "PUT").status == 413
        assert app.request("/echo", b"there and back").body == b"there and back"


def test_a_store_refuses_a_caller_with_another_key_and_does_not_start_without_one(
    rdma_guests, pair
):
    guest = rdma_guests.cluster.guest(PLACES[0])
    program = installation.which("offpath-shared-qp")
    call = f"{program} serve --socket=@stranger --peer={store_at(PLACES[1])}"
    status, said = guest.attempt(f"OFFPATH_STORE_KEY={'00' * 32} {call} 2>&1")
    assert (status, "give both sides the same OFFPATH_STORE_KEY" in said) == (1, True)
    status, said = guest.attempt(f"{program} peer 2>&1")
    assert (status, "OFFPATH_STORE_KEY is not set" in said) == (1, True)
