"""The verbs cache: under a mock of mlx5 here, and under stock rdma-core on Soft-RoCE."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import offpath
from offpath import installation
from offpath.targets import Place

pytestmark = pytest.mark.timeout(300)

LIBRARY = installation.binaries() / "liboffpath_verbs_preload.so"
NEW, OLD = Place(0), Place(1)
on_both_kernels = pytest.mark.parametrize("place", [NEW, OLD], ids=["newest", "oldest"])

#: Opens the mock's device, and prints whether that worked, the attempts and the CPUs it counted.
OPEN = """
import ctypes, sys
verb, device = ctypes.CDLL(None).ibv_open_device, (ctypes.c_int * 3)(len(sys.argv) > 1)
verb.restype = ctypes.c_void_p
print(int(verb(device) is not None), device[1], device[2])
"""
CPUS = Path("/proc/cpuinfo").read_text().count("processor\t")


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("mock"), Path(__file__).with_name("verbs_mock.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "libibverbs.so.1"], check=True)
    return folder


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFPATH_VERBS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/verbs.cache"


@pytest.fixture
def open_device(mock, cache, tmp_path):
    """Gives how many attempts it took, and whether the last had /proc/cpuinfo from the cache."""

    def run(*arguments, **variables):
        trace = tmp_path / "trace"
        trace.write_text("")
        command = [installation.program("offpath-verbs"), "exec", f"--trace={trace}", "--"]
        command += [sys.executable, "-S", "-c", OPEN, *arguments]
        env = os.environ | {"LD_LIBRARY_PATH": str(mock)} | variables
        worked, attempts, cpus = map(int, subprocess.check_output(command, env=env).split())
        (record,) = map(json.loads, trace.read_text().splitlines())
        assert (worked, cpus, record["verb"], record["ok"]) == (1, CPUS, "ibv_open_device", True)
        assert "/proc/cpuinfo" in record["read"] + record["cached"]
        return attempts, not record["read"]

    return run


def learn(open_device):
    assert [open_device() for _ in range(4)] == [(1, False)] * 3 + [(1, True)]


def state():
    command = [installation.program("offpath-verbs"), "status", "--json"]
    return json.loads(subprocess.check_output(command))["state"]


def test_cpuinfo_is_served_once_three_processes_have_read_the_same(open_device):
    learn(open_device)
    assert open_device(OFFPATH_VERBS_CACHE="OFF") == (1, False)
    assert "/proc/cpuinfo: cached" in offpath("verbs", "status").stdout
    assert offpath("verbs", "drop").returncode == 0
    assert state() == "missing"


def test_a_verb_that_fails_with_the_cache_drops_it_and_runs_again(open_device):
    learn(open_device)
    assert open_device("rejecting the cache") == (2, False)
    assert state() == "missing"
    learn(open_device)


@pytest.mark.parametrize(
    ("found", "spoil"),
    [
        ("corrupt", lambda file: file.write_bytes(b"")),
        ("corrupt", lambda file: file.write_bytes(file.read_bytes().replace(b"proce", b"PROCE"))),
        ("foreign", lambda file: file.chmod(0o666)),
    ],
)
def test_a_spoilt_cache_is_never_served_and_is_rebuilt(open_device, cache, found, spoil):
    learn(open_device)
    spoil(cache)
    assert state() == found
    learn(open_device)
    assert state() == "valid"


def test_a_program_works_where_no_cache_can_be_written(open_device):
    assert {open_device(OFFPATH_VERBS_CACHE="/proc/nowhere") for _ in range(4)} == {(1, False)}


def test_a_program_that_calls_no_verb_is_left_alone(cache):
    done = offpath("verbs", "exec", "--", "sh", "-c", "grep -c ^processor /proc/cpuinfo; exit 7")
    assert (done.returncode, done.stdout, done.stderr) == (7, f"{CPUS}\n", "")
    assert not cache.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "status", "complaint"),
    [
        ("exec no-such-program", 2, "cannot run no-such-program"),
        ("exec --trace /no/such/folder true", 2, "cannot write to /no/such/folder"),
        ("profile --rounds 0", 2, "1..=10000"),
        ("profile --cpus 9999 true", 2, "may use only"),
        ("profile true", 1, "true calls no verb"),
        ("profile false", 1, "false has failed"),
    ],
)
def test_mistakes_are_named(cache, arguments, status, complaint):
    command = [installation.program("offpath-verbs"), *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "")
    assert complaint in done.stderr


class Host:
    """A guest, with a cache of one test's own."""

    def __init__(self, vm, place, name):
        self.guest, self.folder = vm.cluster.guest(place), f"/tmp/{name}"
        self.variables = [f"OFFPATH_VERBS_CACHE={self.folder}", f"LD_PRELOAD={LIBRARY}"]

    def stock(self, command):
        return self.guest.attempt(command)

    def cached(self, command):
        return self.guest.attempt(f"{shlex.join(['env', *self.variables])} {command}")

    def verbs(self, arguments):
        program = shlex.quote(installation.program("offpath-verbs"))
        return json.loads(self.guest.shell(f"{self.variables[0]} {program} {arguments}"))

    def heals(self, found, reason):
        """The next program behaves as stock, and leaves a cache that the one after it uses."""
        status = self.verbs("status --json")
        assert status["state"] == found
        assert reason in status["reason"]
        expected = self.stock("ibv_devinfo")
        assert expected[0] == 0
        for is_used in (False, True):
            assert self.cached("OFFPATH_VERBS_TRACE=/tmp/trace ibv_devinfo") == expected
            listing = json.loads(self.guest.shell("head -1 /tmp/trace; rm /tmp/trace"))
            assert bool(listing["cached"]) == is_used


@pytest.fixture
def host(rdma_guests, tmp_path):
    return lambda place: Host(rdma_guests, place, tmp_path.name)


@on_both_kernels
def test_ibv_devinfo_prints_the_same_with_fewer_system_calls(host, place):
    host = host(place)
    expected = host.stock("ibv_devinfo -v")
    assert expected[0] == 0
    assert "PORT_ACTIVE" in expected[1]
    assert [host.cached("ibv_devinfo -v") for _ in range(4)] == [expected] * 4
    assert host.cached("ibv_devinfo -d none") == host.stock("ibv_devinfo -d none")

    def calls(variables):
        strace = shlex.join(["strace", "-f", "-o/tmp/calls", *(f"-E{it}" for it in variables)])
        return host.guest.shell(f"{strace} ibv_devinfo >/dev/null && cat /tmp/calls")

    stock, cached = calls([]), calls(host.variables)
    print("system calls:", stock.count("\n"), "stock,", cached.count("\n"), "cached")
    assert cached.count("\n") < stock.count("\n")
    for spared in ("libmlx5", "/sys/class/infiniband/rxe0/board_id"):
        assert spared in stock
        assert spared not in cached


def test_ibv_rc_pingpong_does_the_same_between_two_kernels(rdma_guests, host):
    server, client = host(NEW), host(OLD)
    command = ["ibv_rc_pingpong", "--gid-idx=1", "--iters=20", "--chk", "--events"]

    def play(is_cached):
        address = rdma_guests.reserve_address(NEW)
        ip, port = address.split(":")
        ours, theirs = (["env", *(it.variables if is_cached else [])] for it in (client, server))
        rdma_guests.start("pingpong", [*theirs, *command, f"--port={port}"], address, NEW)
        heard = rdma_guests.run([*ours, *command, f"--port={port}", ip], place=OLD)
        served = rdma_guests.await_output("pingpong", r"(\d+ iters) in")
        rdma_guests.stop("pingpong")
        return re.sub(r"(QPN|PSN) \w+|[\d.]+ (seconds|Mbit|usec)", "", heard), served

    for it in (server, client):
        it.cached("ibv_devices")
        assert it.verbs("status --json")["providers"]
    stock = play(is_cached=False)
    assert "163840 bytes" in stock[0]
    assert "invalid" not in stock[0]
    assert play(is_cached=True) == stock


def test_the_cache_heals_when_a_device_comes_is_replaced_and_goes(host):
    host = host(NEW)
    add, delete = "rdma link add rxe9 type rxe netdev spare", "rdma link delete rxe9"
    host.guest.load_modules(["dummy"])
    host.cached("ibv_devices")
    host.guest.shell("ip link add spare type dummy")
    try:
        for change in (add, f"{delete} && {add}", delete):
            host.guest.shell(change)
            host.heals("stale", "device")
    finally:
        host.guest.attempt(f"{delete}; ip link delete spare")


def test_another_kernel_s_cache_and_a_corrupt_one_heal(rdma_guests, host):
    new, old, copy = host(NEW), host(OLD), rdma_guests.cluster.scratch / "verbs.cache"
    new.cached("ibv_devices")
    new.guest.shell(f"cp {new.folder}/verbs.cache {copy}")
    old.guest.shell(f"mkdir {old.folder} && cp {copy} {old.folder}")
    old.heals("stale", "kernel")
    old.guest.shell(f"echo damage >>{old.folder}/verbs.cache")
    old.heals("corrupt", "damaged")


def test_a_container_uses_its_host_s_cache_without_the_right_to_write(host):
    host = host(NEW)
    host.cached("ibv_devices")
    inside = f"mount -t sysfs sysfs /sys && mount -o bind {host.folder} {host.folder}"
    inside += f" && mount -o remount,bind,ro {host.folder} && ibv_devices"
    status, _ = host.cached(f"OFFPATH_VERBS_TRACE={host.folder}.trace unshare -mn sh -c '{inside}'")
    assert status == 0
    assert json.loads(host.guest.shell(f"head -1 {host.folder}.trace"))["cached"]


def test_the_profiler_times_each_verb_and_finds_the_constants(host):
    report = host(NEW).verbs("profile --rounds 1 --json")
    assert sorted(it["series"] for it in report["rounds"]) == ["cached", "stock"]
    for verbs in (it["verbs"] for it in report["rounds"]):
        assert verbs["ibv_modify_qp"]["calls"] == 3
        for verb in ("ibv_get_device_list", "ibv_open_device", "ibv_reg_mr", "rdma_connect"):
            assert 0 < verbs[verb]["driver_ns"] < verbs[verb]["wall_ns"]
    findings = {Path(it["call"]).name.split("-")[0]: it for it in report["findings"]}
    assert [findings[it]["constant"] for it in ("ibv_query_device", "librxe")] == [True, True]
    assert [findings[it]["cached"] for it in ("ibv_query_port", "librxe")] == [False, True]
