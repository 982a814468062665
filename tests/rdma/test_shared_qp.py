"""The KRCore-style baseline between two guests, and the experiments that use it or the profiler."""

import json

import pytest

from harness import offpath
from offpath.base.errors import OffpathError
from offpath.lab import verbs
from offpath.verbs.shared import SharedQueue

pytestmark = pytest.mark.timeout(300)

CLIENTS = """
import sys
from offpath.base.errors import OffpathError
from offpath.verbs.shared import SharedQueue

one, other = SharedQueue(sys.argv[1]), SharedQueue(sys.argv[1])
one.region[:5] = b"hello"
one.write(0, 5, remote_offset=64)
assert other.region[:5] == bytes(5)
for mistake in (
    lambda: one.read(0, 8, one.remote_bytes - 7),
    lambda: one.write(len(one.region), 1),
    lambda: one.send(0, 4097),
    lambda: one.read(-1, 1),
    lambda: [SharedQueue(sys.argv[1]) for _ in range(15)],
):
    try:
        mistake()
    except OffpathError as error:
        print(error)

# It leaves with a send under way, whose echo must reach nobody else.
one._socket.send(bytes([2, 0, 0, 0, 5]) + bytes(15))
one.close()
other.read(8, 5, remote_offset=64)
other.region[:3] = b"bye"
other.send(0, 3, echo_offset=16)
print(other.region[8:13], other.region[16:21], "libibverbs" in open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def paths(rdma_guests):
    yield verbs.Paths.start(rdma_guests)
    for name in ("broker", "peer"):
        rdma_guests.stop(name)


@pytest.mark.parametrize("operation", ["read", "write", "send"])
def test_threads_move_verified_data_on_direct_and_shared_pairs(paths, operation):
    points = [("direct", 2, 1), ("direct", 2, 16), ("shared", 1, 1), ("shared", 4, 16)]
    outcomes = paths.load(operation, 1000, 0.02, points)
    assert [(it["path"], it["threads"], it["batch"]) for it in outcomes] == points
    assert all(it["requests"] >= it["threads"] * it["batch"] for it in outcomes)


def test_one_client_s_mistakes_and_end_do_not_reach_another(paths):
    output = paths.target.run(["python3", "-c", CLIENTS, paths.socket], place=verbs.CLIENT)
    assert output.splitlines() == [
        "8 bytes at 4194297 do not fit in 4194304",
        "1 bytes at 32768 do not fit in 32768",
        "this operation moves 1 to 4096 bytes, not 4097",
        "offsets and lengths are whole numbers within the memory",
        "each queue pair has 16 clients already; raise --clients",
        r"b'hello' b'bye\x00\x00' False",
    ]


def test_a_missing_broker_is_named(tmp_path):
    with pytest.raises(OffpathError, match=r"no broker at .*offpath-shared-qp serve"):
        SharedQueue(tmp_path / "socket")


@pytest.mark.guests
@pytest.mark.full
@pytest.mark.timeout(900)
def test_the_figures_run_on_the_vm_target(tmp_path):
    names = [f"swift/fig{number}" for number in (2, 6, 8, 9, 10)]
    done = offpath("run", *names, "--target", "vm", "--quick", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    for name in names:
        result = json.loads((tmp_path / name / "result.json").read_text())
        assert (result["status"], result["fidelity"]) == ("ok", "emulated")
        assert len(result["claims"]) >= 3
