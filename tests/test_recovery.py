import http.client
import os
import re
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import pytest

from harness import App, eventually, is_running
from offpath import installation

#: Only Boutique is held to this. Most of a Python function's restart is its interpreter's.
BACK_WITHIN_S = 2
#: Below the routes' deadline of 5 s, so a request that is only ended by its deadline is a hang.
HANG_S = 4


class Shopper:
    """Goes through every function of the shop, and checks that each reply is its own."""

    def __init__(self, number):
        self.number, self.turns = number, count(1)

    def visit(self, ask):
        turn = next(self.turns)
        quantity, session = turn % 900 + 1, f"{self.number}-{turn}"
        cookie = {"Cookie": f"shop_session-id={session}"}
        assert ask("/cart", f"product_id=MUG&quantity={quantity}", cookie, 303) == ""
        assert "<h1>Brass fountain pen</h1>" in ask("/product/PEN", None, cookie, 200)
        form = (
            f"email={session}@x&street_address=s&zip_code=z&city=c&country=c"
            "&credit_card_number=4242424242424242"
            "&credit_card_expiration_month=1&credit_card_expiration_year=2099"
        )
        receipt = ask("/cart/checkout", form, cookie, 200)
        assert f" for {session}@x." in receipt
        assert re.findall(r"× (\d+)", receipt) == [str(quantity)]


class Relayer(Shopper):
    def visit(self, ask):
        text = f"{self.number}-{next(self.turns)} " * 500
        assert ask("/front/relay?side,back,side", text, {}, 200) == text


class RefusedError(Exception):
    pass


class Load:
    def __init__(self, app, visitor):
        self.app, self.visitor = app, visitor
        self.outcomes, self.faults, self.stop = Counter(), [], threading.Event()
        #: When the latest visit that went well began, by client.
        self.good = dict.fromkeys(range(6), 0.0)

    def client(self, number):
        visitor = self.visitor(number)
        with closing(self.app.connect(HANG_S)) as connection:

            def ask(path, body, headers, status):
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                text = response.read().decode()
                # A restarted cart service has forgotten its carts.
                if response.status in {502, 503} or "cart is empty" in text:
                    raise RefusedError
                assert response.status == status, text
                return text

            while not self.stop.is_set():
                began = time.monotonic()
                try:
                    visitor.visit(ask)
                    self.good[number] = began
                except (RefusedError, ConnectionError, http.client.IncompleteRead):
                    connection.close()
                except Exception as error:
                    self.faults.append(repr(error))
                    return

    @contextmanager
    def running(self, path, seconds=100):
        threads = [threading.Thread(target=self.client, args=[number]) for number in self.good]
        command = [
            installation.which("wrk"),
            "-t1",
            "-c40",
            f"-d{seconds}",
            f"http://{self.app.address}{path}",
        ]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as wrk:
            try:
                for thread in threads:
                    thread.start()
                yield self
            finally:
                wrk.terminate()
                self.stop.set()
                for thread in threads:
                    thread.join()
        assert self.faults == []

    def await_service(self, seconds):
        since = time.monotonic()
        eventually(lambda: self.faults or min(self.good.values()) > since, seconds)
        assert self.faults == []


def kill_each(app, load, groups, within=20):
    load.await_service(20)
    for names in groups:
        print("killing", names)
        before, killed = app.pids(), time.monotonic()
        for name in names:
            os.kill(before[name], signal.SIGKILL)
        eventually(lambda: not any(is_running(before[name]) for name in names))  # noqa: B023
        load.await_service(within - (time.monotonic() - killed))
        eventually(lambda: app.status()["ready"])
        after = app.pids()
        assert {name for name in after if after[name] != before[name]} == set(names)


def test_boutique_survives_the_death_of_each_process_under_load(stage, up):
    app = up(stage.example("boutique"))
    names = list(app.pids())
    assert len(names) == 15
    with Load(app, Shopper).running("/") as load:
        together = [["agent@worker2", "currency"], ["agent@worker1", "engine@worker1"], names]
        kill_each(app, load, [*([name] for name in names), *together], BACK_WITHIN_S)
    app.assert_idle()


@pytest.mark.parametrize(
    "settings",
    [
        {"network": {"fabric": "tcp"}, "gateway": {"node": "a"}},
        {"network": {"channel": "socket", "local_calls": "engine", "wait": "sleep"}},
        {"network": {"transfer": "write-copy", "wait": "sleep"}},
        {"network": {"transfer": "write-lock", "mode": "on-path", "wait": "sleep"}},
    ],
    ids=["tcp and a gateway on the worker", "no shared rings", "write-copy", "write-lock on-path"],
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
