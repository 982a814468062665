"""Functions that start cold, warm or by fork, and that scale with their load."""

import itertools
import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from harness import App, descendants, eventually, is_running
from metrics import Page
from offpath import installation

CONTAINED = ["cold", "warm", "fork"]
ELASTIC = {"min": 0, "max": 3, "target": 1, "keep_warm": "50ms"}
#: Some distributions give user namespaces to root alone, so only one test relies on them.
OWN_USER = {"as_nobody": False}
pytestmark = [pytest.mark.root, pytest.mark.usefixtures("runc")]


def manifest(stage, functions, deadline="20s", **settings):
    command = ["python3", str(stage.path / "functions/replica.py")]
    return {
        "functions": {name: {"command": command, **it} for name, it in functions.items()},
        "routes": [{"path": f"/{it}/*", "function": it, "deadline": deadline} for it in functions],
        **settings,
    }


@pytest.fixture
def serve(stage, up):
    return lambda functions, **settings: up(manifest(stage, functions, **settings), **OWN_USER)


def fleet(app, name="f"):
    return next(it for it in app.status()["elastic"] if it["name"] == name)


def replicas(app, name="f"):
    return sum(map(fleet(app, name).get, ["starting", "serving", "stopping"]))


def await_zero(app, name="f"):
    eventually(lambda: replicas(app, name) == 0)


def containers(app):
    return sorted(it.name for it in (app.state / "offpath-containers/state").glob("*"))


def cgroups(ids):
    folders = (Path(root, it) for root, names, _ in os.walk("/sys/fs/cgroup") for it in names)
    return [it for it in folders if it.name in ids]


def volume(stage, name):
    (folder := stage.path / name).mkdir(exist_ok=True)
    return str(folder)


@pytest.mark.parametrize("start", ["process", *CONTAINED])
def test_a_function_at_zero_answers_its_next_request_and_starts_as_it_says(serve, start):
    app = serve({"f": {"start": start, "scale": ELASTIC}})
    assert not [it for it in app.status()["processes"] if it["role"] == "function"]
    first = app.json("/f/who")
    await_zero(app)
    second = app.json("/f/who")
    await_zero(app)

    assert first["attached"] != second["attached"]
    assert (first["loaded"] == second["loaded"]) == (start == "fork")
    for kind in "pid", "ipc":
        is_ours = first[kind] == str(Path(f"/proc/self/ns/{kind}").readlink())
        assert is_ours == (start == "process")
    assert len(containers(app)) == (start in {"warm", "fork"})
    assert start == "cold" or first["pid"] == second["pid"]

    page = Page(app.status()["metrics"])
    assert page.sum("function_starts_total", function="f", start=start) == 2
    assert page.sum("function_start_duration_seconds_count", start=start) == 2
    assert page.sum("function_retirements_total") == 2
    assert page.sum("function_replicas") == page.sum("function_held_requests") == 0
    app.assert_idle()
    assert "restarting" not in app.log


def test_a_user_who_is_not_root_gets_containers_too(stage, up):
    app = up(manifest(stage, {it: {"start": it} for it in CONTAINED}))
    assert [app.json(f"/{it}/who")["host"] for it in CONTAINED] == CONTAINED


def test_rust_forks_too(stage, up):
    functions = {"echo": {"command": ["offpath-echo"], "start": "fork", "scale": ELASTIC}}
    app = up({"functions": functions, "routes": [{"path": "/", "function": "echo"}]}, **OWN_USER)
    for body in b"first", b"second":
        assert app.request("/", body).body == body
        await_zero(app, "echo")


def test_replicas_follow_the_load_between_min_and_max(stage, serve):
    gate = volume(stage, "gate")
    scale = {**ELASTIC, "min": 1, "keep_warm": "1s"}
    app = serve({"f": {"start": "fork", "scale": scale, "volumes": [gate]}})
    assert fleet(app)["serving"] == 1
    with ThreadPoolExecutor(8) as clients:
        served_by = set(clients.map(lambda _: app.json("/f/gate", [gate, 3]), range(8)))
    assert len(served_by) == 3
    eventually(lambda: replicas(app) == 1)
    assert fleet(app)["starts"] == 3
    assert app.json("/f/who")["attached"] in served_by


def test_a_replica_stays_for_keep_warm(serve):
    app = serve({"f": {"scale": {"min": 0, "keep_warm": "1h"}}, "g": {"scale": ELASTIC}})
    first = app.json("/f/who")
    app.json("/g/who")
    await_zero(app, "g")
    assert app.json("/f/who") == first


@pytest.mark.parametrize("network", [{}, {"fabric": "tcp", "channel": "tcp"}], ids=["ring", "tcp"])
def test_scaling_down_under_load_loses_no_request(serve, network):
    scale = {"min": 0, "max": 6, "target": 1, "keep_warm": "0s"}
    app = serve({"f": {"start": "fork", "scale": scale}}, network=network)
    over = threading.Event()

    def client(pause):
        with closing(app.connect()) as connection:
            for serial in itertools.count():
                connection.request("POST", f"/f/sleep?{0.01 * (serial % 4)}", str(serial))
                response = connection.getresponse()
                body = response.read()
                assert response.status == 200, body
                assert json.loads(body)[1] == str(serial)
                if over.wait(pause * (serial % 5)):
                    return

    with ThreadPoolExecutor(6) as clients:
        # The first two never pause, so every retirement happens under load.
        runs = [clients.submit(client, pause) for pause in (0, 0, 0.03, 0.04, 0.05, 0.06)]
        metrics = app.status()["metrics"]
        try:
            eventually(lambda: Page(metrics).sum("function_retirements_total") >= 20, 60)
        finally:
            over.set()
        for run in runs:
            run.result()
    await_zero(app)
    app.assert_idle()
    assert "restarting" not in app.log


def test_other_functions_wake_one_and_its_messages_are_finished(stage, serve):
    folder = volume(stage, "messages")
    app = serve({"front": {}, "f": {"start": "fork", "scale": ELASTIC, "volumes": [folder]}})
    assert app.json("/front/call", ["f", "there"]) == "there"
    assert app.json("/f/call", ["front", "back"]) == "back"
    await_zero(app)
    assert app.json("/front/send", ["f", f"{folder}/done"]) == ""
    await_zero(app)
    assert Path(folder, "done").exists()


def test_held_requests_are_bounded_and_end_at_their_deadline(stage, up):
    app = up(
        {
            "gateway": {"node": "worker"},
            "tenants": {"t": {"buffers": 256}},
            "functions": {"f": {"command": ["sleep", "60"], "scale": {"min": 0}}},
            "routes": [{"path": "/", "function": "f", "deadline": "2s"}],
        }
    )
    with ThreadPoolExecutor(135) as clients:
        statuses = clients.map(lambda _: app.request("/").status, range(135))
    assert sorted(statuses) == [503] * 7 + [504] * 128
    app.assert_idle()


def test_a_replica_that_ignores_sigterm_is_killed_and_never_exceeds_max(serve):
    scale = {**ELASTIC, "max": 1}
    app = serve({"f": {"start": "fork", "scale": scale, "env": {"STUBBORN": "1"}}})
    app.json("/f/who")
    eventually(lambda: fleet(app)["stopping"])
    old = app.pids()["f"]
    app.json("/f/who")
    assert not is_running(old)


def test_tenants_share_no_container(stage, serve):
    shared = volume(stage, "shared")
    functions = {
        "a": {"tenant": "one", "start": "warm", "volumes": [shared]},
        "b": {"tenant": "two", "start": "warm"},
    }
    app = serve(functions, tenants={"one": {}, "two": {}})
    a, b = app.json("/a/who"), app.json("/b/who")
    assert all(a[kind] != b[kind] for kind in ("mnt", "pid", "ipc"))
    for scratch in "/tmp/offpath-note", "/dev/shm/offpath-note":
        assert app.json("/a/write", scratch) == len("written")
        assert app.json("/b/read", scratch) == "FileNotFoundError"
    assert app.json("/a/write", f"{shared}/note") == len("written")
    assert app.json("/b/write", f"{shared}/note") == "OSError"
    assert app.json("/b/read", f"/proc/{app.pids()['a']}/environ") == "FileNotFoundError"
    assert app.json("/a/call", ["b", "hello"]) == "DENIED"


def test_a_function_in_a_container_is_confined_like_any_other(stage, up):
    tokens = str(stage.private("a-token-for-the-gateway\n"))
    app = manifest(stage, {"f": {"start": "fork"}})
    app["routes"].append({"path": "/private", "function": "f", "tokens": tokens})
    assert up(app, **OWN_USER).json("/f/read", tokens) == "PermissionError"


def test_every_process_that_dies_is_replaced(serve):
    app = serve(
        {it: {"start": it} for it in CONTAINED} | {"f": {"start": "fork", "scale": ELASTIC}}
    )

    def answers():
        return all(app.request(f"/{it}/who").status == 200 for it in [*CONTAINED, "f"])

    def kill(name, pid):
        old = app.pids()[name]
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: app.pids()[name] not in {old, None} and app.status()["ready"])
        eventually(answers)
        await_zero(app)

    for name in [*CONTAINED, "warm.container", "f.init", "agent@worker", "engine@worker"]:
        kill(name, app.pids()[name])
    cold = app.pids()["cold"]
    supervisor = app.process.pid
    children = Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text().split()
    kill("cold", next(int(it) for it in children if cold in descendants(it)))
    assert not is_running(cold)
    assert len(containers(app)) == 4
    assert "function fork ended (signal: 9 (SIGKILL)); restarting it" in app.log
    app.assert_idle()


def test_a_fixed_replica_that_exits_with_0_has_done_its_work(serve):
    app = serve({"f": {"start": "fork"}})
    assert app.request("/f/exit?3").status == 502
    assert app.request("/f/exit?0").status == 502
    eventually(lambda: app.pids()["f"] is None and app.status()["ready"])
    assert "ended (exit status: 3)" in app.log
    assert fleet(app)["starts"] == 2


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda it: it.name)
def test_no_container_is_left_behind(serve, ending):
    app = serve({it: {"start": it} for it in CONTAINED})
    ids, pids = containers(app), descendants(app.process.pid)
    assert len(ids) == 3
    assert cgroups(ids) or os.geteuid() != 0
    app.process.send_signal(ending)
    app.process.wait(20)
    if ending == signal.SIGKILL:
        eventually(lambda: not any(map(is_running, pids)))
    else:
        assert [it.name for it in app.state.iterdir()] == ["lock"]
    assert not any(map(is_running, pids))
    assert not containers(app)
    assert not cgroups(ids)


@pytest.mark.parametrize("start", CONTAINED)
def test_a_function_that_cannot_start_fails_the_app(stage, start):
    failing = {"command": ["sh", "-c", "echo broken >&2; exit 7"], "start": start}
    app = App(stage, manifest(stage, {"f": failing}), **OWN_USER)
    assert app.process.wait(30) == 1
    for part in "broken", "ended (exit status: 7)", "function f failed 3 times while starting":
        assert part in app.log
    assert not containers(app)


def test_a_missing_runtime_is_named_with_its_cure(tmp_path):
    (tmp_path / "app.toml").write_text('functions.f = { command = ["true"], start = "cold" }')
    environment = {"OFFPATH_OCI_RUNTIME": "no-runc", "OFFPATH_STATE_DIR": str(tmp_path / "state")}
    command = [installation.offpathd(), "up", tmp_path / "app.toml"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert "`no-runc` is not installed; run `offpath setup containers`" in done.stderr


def test_any_program_can_be_run_cold_or_warm(tmp_path):
    def contain(*words):
        command = [installation.offpathd(), "contain", *map(str, words)]
        return subprocess.Popen(
            command, env=installation.environment(), stdout=subprocess.PIPE, text=True
        )

    def outcome(*words):
        with contain(*words) as process:
            return process.communicate(timeout=30)[0], process.returncode

    assert outcome("--", "sh", "-c", "uname -n; exit 3") == ("container\n", 3)
    with contain("--hold", held := tmp_path / "held") as holder:
        try:
            assert holder.stdout.readline() == "offpath: holding a container\n"
            assert outcome("--enter", held, "--", "sh", "-c", "echo kept >/dev/shm/note")[1] == 0
            assert outcome("--enter", held, "--", "cat", "/dev/shm/note") == ("kept\n", 0)
            assert outcome("--hold", held)[1] == 1
        finally:
            holder.terminate()
    assert (holder.returncode, held.exists()) == (0, False)
    assert outcome("--enter", held, "--", "true")[1] == 1


@pytest.mark.parametrize("rounds", [8, pytest.param(100, marks=pytest.mark.full)])
def test_an_app_starts_straight_after_a_kill_while_its_container_was_starting(stage, rounds):
    app = {"functions": {"echo": {"command": ["offpath-echo"], "start": "fork"}}}
    app["routes"] = [{"path": "/", "function": "echo"}]
    for turn in range(rounds):
        killed = App(stage, app, **OWN_USER)
        while not (killed.state / "offpath-containers").exists():
            assert killed.process.poll() is None, killed.log
        time.sleep(turn * 7 % 60 / 1000)
        killed.process.send_signal(signal.SIGSTOP)
        children = Path(
            f"/proc/{killed.process.pid}/task/{killed.process.pid}/children"
        ).read_text()
        killed.process.kill()
        killed.process.wait()
        with App(stage, app, state=killed.state, **OWN_USER) as successor:
            assert successor.request("/", b"served").body == b"served"
        eventually(lambda pids=children: not any(map(is_running, pids.split())))
