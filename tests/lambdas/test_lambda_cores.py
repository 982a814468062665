"""The runtime on several cores."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually, hang_a_thread
from lambda_servers import Caller, Runtime, run, source, write
from offpath import installation
from offpath.lab import lambdas

pytestmark = pytest.mark.lambdas

#: Enough that the kernel's hash leaves no core without one.
FLOWS = 32
COUNT = "static char calls = '0'; calls++; reply_append(data, &calls, 1);"
BUSY = 'for (volatile int turn = 0; turn < 40000; turn++) {} reply_append(data, "ok", 2);'


def counts(runtime):
    """What one call by each of many flows is told."""
    found = []
    for _ in range(FLOWS):
        caller = Caller(runtime.address)
        with caller.socket:
            caller.send(runtime.id("count"))
            found.append(caller.receive()[2])
    return found


def test_each_core_has_its_own_globals_and_all_are_swapped_and_counted(tmp_path):
    manifest = write(tmp_path, {"count": {"lambda": source(tmp_path / "count.c", COUNT)}})
    with Runtime(manifest, "--cores=2") as runtime:
        assert counts(runtime).count(b"1") == 2
        assert runtime.page().sum("lambda_requests_total") == FLOWS
        source(tmp_path / "count.c", 'reply_append(data, "new", 3);')
        assert runtime.swap()["event"] == "swapped"
        assert set(counts(runtime)) == {b"new"}

        second = run("serve", manifest, "--cores=2", f"--listen={runtime.address}")
        assert (second.returncode, b"already in use" in second.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--cores=0"], b"from 1 to 64"),
        (["--cores=2", "--port=memif:m", "--listen=192.0.2.1:1"], b"1 with a memif"),
    ],
)
def test_cores_that_cannot_serve_are_refused(tmp_path, flags, cause):
    done = run("serve", write(tmp_path, {"a": {"lambda": source(tmp_path / "a.c", "")}}), *flags)
    assert (done.returncode, cause in done.stderr) == (2, True)


def test_the_gateway_s_calls_reach_every_core(up, lambda_runtime, stage):
    slow = f"static char calls = '0'; calls += calls < '2'; {BUSY.partition('reply')[0] * 20}"
    file = source(stage.folder() / "count.c", slow + "reply_append(data, &calls, 1);")
    app = up(
        {
            "lambdas": {"cores": 2},
            "functions": {"count": {"lambda": file}},
            "routes": [{"path": "/", "function": "count"}],
        }
    )
    seen = []
    with ThreadPoolExecutor(8) as threads:

        def has_two_first_calls():
            seen.extend(threads.map(lambda _: app.request("/").body, range(32)))
            return seen.count(b"1") == 2

        eventually(has_two_first_calls)
    assert set(seen) == {b"1", b"2"}


@pytest.mark.full
def test_the_runtime_is_replaced_when_only_one_core_hangs(up, lambda_runtime, stage):
    app = up(
        {
            "lambdas": {"cores": 2},
            "functions": {"count": {"lambda": source(stage.folder() / "count.c", COUNT)}},
            "routes": [{"path": "/", "function": "count"}],
        }
    )
    [(name, pid)] = [it for it in app.pids().items() if it[0].startswith("lambdas")]
    # Silence counts only from the first answer.
    time.sleep(2)
    hang_a_thread(pid, "core 1", until=lambda: f"{name} has not answered" in app.log, seconds=90)
    eventually(lambda: app.request("/").status == 200)
    assert app.pids()[name] != pid


@pytest.mark.quiet
@pytest.mark.parametrize(("flows", "weight"), [(FLOWS, 3), (1, 1)])
def test_tenants_share_the_cores_by_weight_however_few_flows_one_has(tmp_path, flows, weight):
    # Weights decide only among queues, so a tenant's must outlast its client's wait for a core.
    file = source(tmp_path / "busy.c", BUSY.replace("40000", "400000"))
    functions = {it: {"lambda": file, "tenant": it} for it in "ab"}
    manifest = write(tmp_path, functions, tenants={"a": {"weight": weight}, "b": {}})
    with Runtime(manifest, "--cores=2") as runtime:

        def client(name, flows):
            calls = [{"lambda": runtime.id(name), "path": "", "request": "", "reply": b"ok".hex()}]
            (script := tmp_path / f"{name}.json").write_text(json.dumps(calls))
            command = lambdas.Server(runtime.address, "udp").client(
                str(script), flows=flows, in_flight=64, seconds=2, warm_up=1
            )
            return subprocess.Popen(
                command, stdout=subprocess.PIPE, env=installation.environment(), text=True
            )

        clients = client("a", flows), client("b", FLOWS)
        a, b = (lambdas.Report.read(it.communicate()[0]).rps for it in clients)
    assert a / (a + b) == pytest.approx(weight / (weight + 1), abs=0.05)
