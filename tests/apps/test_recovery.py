import os
import signal
from pathlib import Path

import pytest

from checked_load import Load, Relayer, Shopper, kill_each
from harness import App, eventually, is_running

#: Only Boutique is held to this. Most of a Python function's restart is its interpreter's.
BACK_WITHIN_S = 2


@pytest.mark.quiet
def test_boutique_survives_the_death_of_each_process_under_load(stage, up):
    app = up(stage.example("boutique"))
    names = list(app.pids())
    assert len(names) == 15
    with Load(app, Shopper).running("/") as load:
        together = [["agent@worker2", "currency"], ["agent@worker1", "engine@worker1"], names]
        kill_each(app, load, [*([name] for name in names), *together], BACK_WITHIN_S)
    app.assert_idle()


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        {"network": {"fabric": "tcp"}, "gateway": {"node": "a"}},
        {"network": {"channel": "socket", "local_calls": "engine", "wait": "sleep"}},
        {"network": {"transfer": "write-copy", "wait": "sleep"}},
        {"network": {"transfer": "write-lock", "mode": "on-path", "wait": "sleep"}},
        {"network": {"cores": 2, "wait": "sleep"}},
        {"network": {"cores": 16, "fabric": "tcp"}},
    ],
    ids=[
        "tcp and a gateway on the worker",
        "no shared rings",
        "write-copy",
        "write-lock on-path",
        "two cores",
        "a core for each link",
    ],
)
def test_other_configurations_survive_too(stage, up, settings):
    functions = {"front": {"node": "a"}, "side": {"node": "a"}, "back": {"node": "b"}}
    app = up(stage.probes(functions, nodes=["a", "b"], **settings))
    with Load(app, Relayer).running("/front/relay?back") as load:
        kill_each(app, load, [[name] for name in app.pids()])
    app.assert_idle()


def test_a_function_that_dies_while_its_agent_is_stopped_is_cleared_up_by_the_next(stage, up):
    app = up(stage.probes({"one": {}}))
    assert app.request("/one/hoard").status == 503
    pids = app.pids()
    assert max(app.in_use()) > 500
    os.kill(pids["agent@worker"], signal.SIGSTOP)
    os.kill(pids["one"], signal.SIGKILL)
    assert None in app.in_use()
    os.kill(pids["agent@worker"], signal.SIGKILL)
    app.assert_idle()
    eventually(lambda: app.request("/one/echo", "back").body == b"back")


def test_killing_the_supervisor_leaves_nothing_that_blocks_the_next_start(stage, up):
    first = up(stage.example("echo"))
    children = first.pids().values()
    with first.socket():
        first.process.kill()
        second = up(stage.example("echo"), state=first.state, listen=first.address)
    assert second.request("/echo?again").body == b"again"
    eventually(lambda: not any(map(is_running, children)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_everything_quietly(stage, up, number):
    app = up(stage.example("boutique"))
    children = app.pids().values()
    app.process.send_signal(number)
    assert app.process.wait(20) == 0
    assert not any(map(is_running, children))
    assert app.log.splitlines() == [f"offpath: serving http://{app.address}"]


def test_a_taken_state_directory_or_port_is_refused(stage, up):
    first = up(stage.example("echo"))
    for clash, cause in [
        ({"state": first.state}, "already running"),
        ({"listen": first.address}, "--listen"),
    ]:
        second = App(stage, stage.example("echo"), **clash)
        assert second.process.wait(20) == 1
        assert cause in second.log
    assert first.request("/echo?still").body == b"still"


def test_a_function_that_cannot_start_fails_the_app(stage):
    app = App(stage, {"functions": {"broken": {"command": ["sh", "-c", "echo oops; exit 3"]}}})
    assert app.process.wait(20) == 1
    assert "oops" in app.log
    assert "function broken failed 3 times" in app.log


@pytest.mark.parametrize(("status", "restarts"), [(0, 0), (1, 1)])
def test_only_a_function_that_fails_is_restarted(stage, up, status, restarts):
    app = up(stage.probes({"one": {}}))
    before = app.pids()["one"]
    assert app.request(f"/one/exit?{status}").status == 502
    eventually(lambda: app.pids()["one"] != before and app.status()["ready"])
    assert app.status()["processes"][-1]["restarts"] == restarts
    assert app.request("/one/echo").status == (200 if restarts else 503)


def test_daemons_show_under_their_own_names_without_root(stage, up):
    processes = up(stage.example("echo")).status()["processes"]
    daemons = [it for it in processes if it["role"] != "function"]
    names = {Path(f"/proc/{it['pid']}/comm").read_text().strip() for it in daemons}
    assert names == {"offpath-agent", "offpath-engine", "offpath-gateway"}
