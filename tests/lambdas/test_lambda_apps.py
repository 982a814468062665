"""Lambdas as functions of an app: behind the gateway, called by host functions, and reloaded."""

import os
import random
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from checked_load import Load, Shopper, kill_each
from example_apps import grey, page
from harness import App, eventually, is_running, offpath
from lossy_link import FAR, NEAR, lossy_link
from metrics import Page
from offpath import apps, installation
from offpath.base.errors import UsageError
from offpath.lab import servers
from offpath.targets import Local


def workloads(stage, memcached):
    manifest = apps.check(stage.example("lambda"))
    for name in ("get", "set"):
        manifest["functions"][name]["services"]["memcached"] = memcached
    return manifest


def try_workloads(app, number, pixels=16_000):
    chance = random.Random(number)
    key, value, image = f"app-{number}", chance.randbytes(900), chance.randbytes(4 * pixels)
    assert app.request(f"/page?{number % 3}").body.decode() == page(number % 3)
    assert app.request(f"/kv?{key}", value).body == b"stored\n"
    assert app.request(f"/kv?{key}").body == value
    assert app.request("/grey", image).body == grey(image)


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_the_three_workloads_answer_through_the_gateway_with_no_process_on_the_host(
    stage, up, memcached
):
    app = up(workloads(stage, memcached))
    try_workloads(app, 1, pixels=250_000)
    reply = app.request("/page")
    assert (reply.status, reply.getheader("Content-Type")) == (200, "text/plain")
    assert [app.request(path).status for path in ("/page?9", "/kv?absent")] == [404, 404]
    assert app.request("/page?served").body == b"2\n"
    assert set(app.pids()) == {"gateway", "lambdas", "agent@worker", "engine@worker"}
    app.assert_idle()
    metrics = Page(app.status()["metrics"])
    assert metrics.sum("lambda_requests_total", function="grey", outcome="ok") == 1


@pytest.mark.root
@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_they_answer_rightly_when_the_fabric_loses_and_reorders_packets(stage, tmp_path):
    with lossy_link(0.03) as fates, Local(tmp_path) as target, ExitStack() as cleanup:
        manifest = workloads(stage, servers.memcached(target))
        manifest["network"]["fabric"] = "tcp"

        def start(role, node, address):
            nodes = {"worker": {"fabric": f"{address}:7400", "lambdas": f"{address}:7403"}}
            site = {"key": "5a" * 32, "role": role, "node": node, "nodes": nodes}
            return App(stage, manifest, site=site)

        cleanup.push(start("worker", "worker", NEAR))
        gateway = cleanup.enter_context(start("ingress", "ingress", FAR))
        with ThreadPoolExecutor(4) as clients:
            list(clients.map(lambda number: try_workloads(gateway, number), range(24)))
        assert gateway.request("/page?served").body == b"24\n"
    assert min(fates["lost"], fates["late"]) > 20


@pytest.fixture
def mixed(stage):
    """A probe of each of two tenants, and two lambdas of the first."""
    tenants = {"shop": {}, "other": {}}
    functions = {"probe": {"tenant": "shop"}, "stranger": {"tenant": "other"}}
    manifest = stage.probes(functions, tenants=tenants)
    web, doorman = stage.private().with_name("Web.c"), stage.path / "functions/doorman.c"
    shutil.copy(stage.path / "examples/lambda/web.c", web)
    manifest["functions"] |= {
        "web": {"tenant": "shop", "lambda": str(web)},
        "door": {"tenant": "shop", "lambda": str(doorman), "next": "probe", "cycles": 100_000},
    }
    manifest["routes"] += [{"path": f"/{it}/*", "function": it} for it in ("web", "door")]
    return manifest


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
@pytest.mark.parametrize("gateway", ["ingress", "worker"])
def test_host_functions_call_lambdas_and_lambdas_pass_calls_to_the_host(up, mixed, gateway):
    app = up(mixed | {"gateway": {"node": gateway}})
    calls = [["web", "2"], ["door", "trap"], ["door", "loop"], ["door", ";to the host and back"]]
    assert app.json("/probe/call", calls) == [page(2), "FAILED", "FAILED", "to the host and back"]
    assert app.json("/stranger/call", [["web", "2"]]) == ["DENIED"]
    app.json("/probe/send", ["door", "a note"])
    assert app.json("/probe/messages") == [["probe", "a note"]]

    assert app.request("/door/echo?here").body == b"the DPU answered"
    assert app.request("/door/echo?elsewhere").body == b"elsewhere"
    assert [app.request(f"/door/echo?{it}").status for it in ("trap", "loop")] == [502, 502]
    assert app.request("/web/?1").body.decode() == page(1)
    eventually(lambda: app.log.count("offpath: lambda door: ") >= 2)
    app.assert_idle()


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_a_lambda_with_a_guarded_route_is_not_served_on_the_port(stage, up, mixed):
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        mixed["lambdas"] = {"listen": (address := f"127.0.0.1:{free.getsockname()[1]}")}
    app = up(mixed)

    def reload_and_call():
        app.write(mixed)
        apps.reload(app.state)
        return offpath("lambda", "call", address, "web", "2")

    assert reload_and_call().stdout == page(2)
    route = next(it for it in mixed["routes"] if it["function"] == "web")
    route["rate_limit"] = {"requests": 100}
    assert reload_and_call().returncode == 1
    assert app.request("/web/?1").body.decode() == page(1)
    assert app.json("/probe/call", [["web", "2"]]) == [page(2)]
    eventually(lambda: "only the gateway and functions can call it" in app.log)


class Reader(Shopper):
    def visit(self, ask):
        number = next(self.turns) % 3
        assert ask(f"/web/?{number}", None, {}, 200).startswith(f"Hello from page {number} ")
        text = f"{self.number}-{next(self.turns)}"
        assert ask(f"/door/echo?{text}", None, {}, 200) == text


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_the_app_survives_the_death_of_each_process_on_a_lambda_s_path(up, mixed):
    app = up(mixed)
    with Load(app, Reader).running("/web/") as load:
        kill_each(app, load, [["lambdas"], ["engine@worker"], ["gateway"], ["probe"]])
    app.assert_idle()
    runtime = app.pids()["lambdas"]
    app.process.kill()
    eventually(lambda: not is_running(runtime))


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_a_reload_swaps_code_under_load_and_a_bad_one_changes_nothing(stage, up, mixed):
    app, source = up(mixed), stage.path / mixed["functions"]["web"]["lambda"]
    original = source.read_text()
    command = [installation.which("wrk"), "-t1", "-c32", "-d60", f"http://{app.address}/web/"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        try:
            for tag in ("blue", "green"):
                source.write_text(f"#define LAMBDA_TAG {tag}\n{original}")
                apps.reload(app.state)
                assert app.request("/web/").body.decode() == page(0, tag)
                eventually(lambda: int(app.request("/web/?served").body) > 200)
        finally:
            wrk.send_signal(signal.SIGINT)
        report = wrk.stdout.read()
    assert "requests in" in report
    assert "Non-2xx" not in report
    assert "Socket errors" not in report

    served = int(app.request("/web/?served").body)
    apps.reload(app.state)
    assert int(app.request("/web/?served").body) >= served, "unchanged code keeps its globals"

    source.write_text(f"{original}\nint broken = ;")
    with pytest.raises(UsageError, match=r"(?s)lambda web: .*Web\.c:\d+:\d+: error: expected"):
        apps.reload(app.state)
    os.kill(app.pids()["lambdas"], signal.SIGKILL)
    eventually(lambda: app.request("/web/").body.decode() == page(0, "green"))


@pytest.mark.lambdas
@pytest.mark.usefixtures("lambda_runtime")
def test_source_that_does_not_compile_stops_the_start_with_the_compiler_s_message(tmp_path):
    (tmp_path / "bad.c").write_text("int broken = ;")
    (tmp_path / "app.toml").write_text('[functions.bad]\nlambda = "bad.c"')
    done = offpath("up", tmp_path / "app.toml", env={"OFFPATH_STATE_DIR": str(tmp_path / "state")})
    assert done.returncode == 2
    assert "bad.c:1:14: error: expected expression" in done.stderr


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ('lambda = "absent.c"', "there is no file"),
        ('lambda = "a.c"\ncommand = ["true"]', "is not for a lambda"),
        ('lambda = "a.c"\nreplicas = 2', "is not for a lambda"),
        ('command = ["true"]\ncycles = 1000', "only for a function that has `lambda`"),
        ('lambda = "a.c"\ncycles = 1', "must be from 100"),
        ('lambda = "a.c"\nnext = "f"', "must be a host function"),
        ('lambda = "a.c"\nmatch.udp_ports = [53]', "needs `lambdas.listen`"),
        ('lambda = "a.c"\nmatch.id = 1\n[functions.g]\nlambda = "a.c"\nmatch.id = 1', "ID 1 too"),
    ],
)
def test_a_mistake_in_a_lambda_s_keys_is_named(tmp_path, keys, cause):
    (tmp_path / "a.c").touch()
    (tmp_path / "app.toml").write_text(f"[functions.f]\n{keys}")
    with pytest.raises(UsageError, match=cause):
        apps.check(tmp_path / "app.toml")


def test_a_manifest_in_other_case_and_line_ends_keeps_the_case_of_its_files(tmp_path):
    (tmp_path / "Web.C").touch()
    text = '\ufeff[Lambdas]\r\nScheduler = "WLBVT"\r\n[Functions.Web]\r\nLAMBDA = "Web.C"\r\n'
    (tmp_path / "app.toml").write_text(text)
    checked = apps.check(tmp_path / "app.toml")
    assert checked["lambdas"] == {"scheduler": "wlbvt"}
    assert checked["functions"]["web"]["lambda"] == "Web.C"
