"""The gateway's master and workers: scaling and reloading, with no request lost."""

import http.client
import operator
import os
import pty
import re
import signal
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest
import tomli_w

from harness import App, eventually, is_running, offpath
from metrics import Page
from offpath import apps, installation
from offpath.base.errors import UsageError

ECHO = {"path": "/echo", "function": "echo"}
#: With no threshold in reach, `min` decides alone when workers come, and they then stay.
FIXED = {"add_above": 100, "retire_below": 0}
#: Here they leave again as soon as `min` allows, since each has less than half a core.
SHRINKING = {"add_above": 100, "retire_below": 50}


@pytest.fixture(autouse=True)
def two_cores():
    """So that on any machine two workers, beside their clients, get less than half a core each."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    yield
    os.sched_setaffinity(0, cores)


def echo(workers, node="ingress", **settings):
    return {
        "functions": {"echo": {"command": ["offpath-echo"]}},
        "routes": [ECHO],
        "gateway": {"node": node, "workers": {"max": 4, "period": "100ms", **workers}},
        **settings,
    }


def reload(app, manifest):
    app.write(manifest)
    apps.reload(app.state)


def workers(app):
    return {it["name"]: it for it in app.status()["processes"] if it["role"] == "gateway"}


def scrape(app):
    return Page(app.status()["metrics"])


def by_worker(app, metric, count):
    page = scrape(app)
    return [page.sum(metric, worker=str(it + 1)) or 0 for it in range(count)]


def await_load_on(app, count):
    """Until that many workers each hold connections and answer on them."""
    eventually(lambda: all(by_worker(app, "http_connections", count)))
    then = by_worker(app, "http_requests_total", count)
    eventually(lambda: all(map(operator.lt, then, by_worker(app, "http_requests_total", count))))


@contextmanager
def under_wrk(app):
    command = [installation.which("wrk"), "-t1", "-c32", "-d100", "--timeout=30"]
    command.append(f"http://{app.address}/echo?ok")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        try:
            eventually(lambda: scrape(app).sum("http_requests_total"))
            yield
        finally:
            wrk.send_signal(signal.SIGINT)
        report = wrk.communicate()[0]
    assert re.search(r"[1-9]\d* requests in", report), report
    assert "Socket errors" not in report, report
    assert "Non-2xx" not in report, report


def get(connection, path):
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read()


@contextmanager
def pipelining(app):
    """A client that always has numbered requests on their way, on one connection throughout."""
    done, counts = threading.Event(), []

    def run():
        with app.socket() as socket, socket.makefile("rb") as responses:
            count = 0
            while not done.is_set():
                batch = range(count, count := count + 8)
                socket.sendall(
                    b"".join(b"GET /echo?%d HTTP/1.1\r\nHost: a\r\n\r\n" % it for it in batch)
                )
                for number in batch:
                    assert responses.readline().startswith(b"HTTP/1.1 200")
                    length = int(http.client.parse_headers(responses)["Content-Length"])
                    assert responses.read(length) == b"%d" % number
            counts.append(count)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert counts, "the pipelining client failed"


@pytest.mark.parametrize(
    ("node", "fabric"), [("ingress", "soft"), ("ingress", "tcp"), ("worker", "soft")]
)
def test_from_one_worker_to_four_and_back_with_a_reload_no_connection_notices(up, node, fabric):
    def manifest(workers, **more):
        return echo(workers, node, network={"fabric": fabric}, **more)

    app = up(manifest(FIXED))
    with ExitStack() as clients:
        clients.enter_context(under_wrk(app))
        reload(app, manifest({**FIXED, "min": 4}))
        await_load_on(app, 4)
        assert list(workers(app)) == ["gateway", "gateway.2", "gateway.3", "gateway.4"]
        pids = [it["pid"] for it in workers(app).values()]
        # These land on any worker. http.client would hide a closed connection, so note its socket.
        idle = [clients.enter_context(closing(app.connect())) for _ in range(40)]
        assert {get(it, "/echo?a") for it in idle} == {(200, b"a")}
        sockets = [it.sock for it in idle]
        for _ in range(4):
            clients.enter_context(pipelining(app))

        routes = [{**ECHO, "path": "/new"}, ECHO]
        reload(app, manifest(SHRINKING, routes=routes))
        eventually(lambda: list(workers(app)) == ["gateway"])
        assert [is_running(pid) for pid in pids] == [True, False, False, False]
        assert {get(it, "/new?b") for it in idle} == {(200, b"b")}
        assert [it.sock for it in idle] == sockets
        assert scrape(app).sum("http_connections") == 32 + 40 + 4
    app.assert_idle()
    assert app.status()["ready"]
    assert "restarting" not in app.log


@pytest.mark.quiet
def test_workers_follow_useful_cpu_time_and_not_polling(up):
    # Two cores cannot keep three workers above 60%, so the thresholds are lower here.
    thresholds = {"add_above": 2, "retire_below": 1}
    app = up(echo(thresholds))
    with under_wrk(app):
        await_load_on(app, 4)
        assert scrape(app).sum("gateway_workers", state="serving") == 4
        assert scrape(app).sum("gateway_handovers_total") > 0
        assert all(by_worker(app, "gateway_useful_seconds_total", 4))
        line = offpath("status", env={"OFFPATH_STATE_DIR": str(app.state)}).stdout.splitlines()[1]
        assert re.fullmatch(r"gateway workers: \d serving \(from 1 to 4\),.* \d+% useful CPU", line)
    eventually(lambda: list(workers(app)) == ["gateway"])

    polling = up(echo({"add_above": 10, "retire_below": 5}, network={"wait": "poll"}))
    eventually(lambda: scrape(polling).sum("process_cpu_seconds_total", role="gateway") > 0.3)
    assert polling.status()["gateway"]["utilisation"] < 0.1
    assert list(workers(polling)) == ["gateway"]


def test_a_killed_worker_costs_only_its_own_connections_and_returns_with_the_new_routes(up):
    app = up(echo({**FIXED, "min": 2}))
    reload(app, echo({**FIXED, "min": 2}, routes=[{**ECHO, "path": "/new"}]))
    first, second = (it["pid"] for it in workers(app).values())

    def connect_past(other):
        os.kill(other, signal.SIGSTOP)
        try:
            connection = app.connect()
            assert get(connection, "/new?a") == (200, b"a")
        finally:
            os.kill(other, signal.SIGCONT)
        return closing(connection)

    with connect_past(second) as kept, connect_past(first) as lost:
        os.kill(second, signal.SIGKILL)
        assert get(kept, "/new?b") == (200, b"b")
        with pytest.raises(ConnectionError):
            get(lost, "/new?b")
    eventually(lambda: workers(app)["gateway.2"]["restarts"] == 1 and app.status()["ready"])
    with connect_past(first) as connection:
        assert get(connection, "/echo")[0] == 404
    app.assert_idle()


def test_a_request_in_flight_outlives_its_route_and_the_retirement_of_its_worker(up, stage):
    def manifest(workers, **more):
        gateway = {"workers": {"max": 2, "period": "100ms", **workers}}
        return stage.probes({"old": {}, "new": {}}, gateway=gateway, **more)

    app = up(manifest({**FIXED, "min": 2}))
    first = workers(app)["gateway"]["pid"]
    os.kill(first, signal.SIGSTOP)
    with closing(app.connect()) as connection:
        try:
            assert get(connection, "/old/echo?a") == (200, b"a")
        finally:
            os.kill(first, signal.SIGCONT)
        connection.putrequest("POST", "/old/echo")
        connection.putheader("Content-Length", 4)
        connection.endheaders(b"ha")

        routes = [{"path": "/new/*", "function": "new"}]
        reload(app, manifest(SHRINKING, routes=routes))
        eventually(lambda: app.status()["gateway"]["retiring"] == 1)
        assert app.request("/old/echo").status == 404
        connection.send(b"lf")
        assert connection.getresponse().read() == b"half"
        eventually(lambda: list(workers(app)) == ["gateway"])
        assert get(connection, "/new/echo?b") == (200, b"b")


def test_a_reload_that_cannot_be_made_is_refused_with_its_cause_and_changes_nothing(up):
    functions = {
        "echo": {"command": ["offpath-echo"], "tenant": "front"},
        "hidden": {"command": ["offpath-echo"], "tenant": "back"},
    }
    tenants = {"front": {}, "back": {}}
    app = up(first := echo({}, functions=functions, tenants=tenants))
    new = {**first, "routes": [{**ECHO, "path": "/new"}]}
    for manifest, cause in [
        ({**new, "routes": [{**ECHO, "function": "nobody"}]}, "there is no function `nobody`"),
        ({**new, "routes": [{**ECHO, "function": "hidden"}]}, "tenant `back`, which had no route"),
        ({**new, "network": {"fabric": "tcp"}}, "`network.fabric` cannot change in a reload"),
        ({**new, "gateway": {"workers": {"max": 2}}}, "`gateway.workers.max` cannot change"),
        ({**new, "functions": {**functions, "more": functions["echo"]}}, "`functions.more` cannot"),
    ]:
        with pytest.raises(UsageError, match=cause):
            reload(app, manifest)
    (app.folder / "app.toml").write_text("[[routes]\n")
    done = offpath("reload", env={"OFFPATH_STATE_DIR": str(app.state)})
    assert (done.returncode, "app.toml:1:" in done.stderr) == (2, True), done.stderr
    (app.folder / "app.toml").unlink()
    app.process.send_signal(signal.SIGHUP)
    eventually(lambda: "not reloaded; the old routes stay" in app.log)
    assert (app.request("/echo").status, app.request("/new").status) == (200, 404)

    app.write({**new, "tenants": {**tenants, "front": {"weight": 7}}})
    app.process.send_signal(signal.SIGHUP)
    eventually(lambda: "offpath: reloaded" in app.log)
    assert (app.request("/echo").status, app.request("/new").status) == (404, 200)
    assert app.status()["weights"] == {"front": 7, "back": 1}
    page = scrape(app)
    outcomes = [page.sum("gateway_reloads_total", outcome=it) for it in ("applied", "refused")]
    assert outcomes == [1, 7]


def test_closing_its_terminal_still_ends_the_app(stage):
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)
    # The first terminal that a session's leader opens becomes its own.
    options = {"start_new_session": True, "preexec_fn": lambda: os.open(name, os.O_RDWR)}
    with App(stage, echo({}), as_nobody=False, **options) as app:
        app.process.send_signal(signal.SIGHUP)
        eventually(lambda: "offpath: reloaded" in app.log)
        os.close(ours)
        assert app.process.wait(20) == 0
    os.close(theirs)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min": 0}, "gateway.workers.min: must be from 1 to 32"),
        ({"min": 3, "max": 2}, "gateway.workers.max: must be from 3 to 32"),
        ({"retire_below": 31}, "at most half of `add_above`"),
        ({"period": "1ms"}, "must be from 100ms"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, settings, cause):
    (tmp_path / "app.toml").write_text(tomli_w.dumps(echo(settings)))
    with pytest.raises(UsageError, match=cause):
        apps.check(tmp_path / "app.toml")
