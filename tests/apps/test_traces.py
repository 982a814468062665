"""`offpath trace` and `offpath logs`."""

import json
import os

import pytest

from harness import App, eventually, offpath
from offpath.base.errors import OffpathError
from offpath.cli import traced_request

CODE = """\
import asyncio, os, sys, time
from offpath.function import Function, Response
function = Function()

async def front(request):
    query = request.http().query
    print("front has", query, flush=True)
    if query == "many":
        replies = await asyncio.gather(*(one(str(it)) for it in range(600)))
        return Response(str(sum(map(int, replies))))
    return Response(await one(query))

async def one(text):
    return bytes(await function.call("back", text))

def back(request):
    text = bytes(request.payload).decode()
    assert text != "fail"
    time.sleep(0.2 * (text == "slow"))
    return text

function.serve(globals()[sys.argv[1]])
"""
TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def app(stage):
    functions = {
        name: {"command": ["python3", "-c", CODE, name], "node": node, "cpus": [0]}
        for name, node in {"front": "a", "back": "b"}.items()
    }
    manifest = {
        "nodes": ["a", "b"],
        "tenants": {"default": {"buffers": 64}},
        "functions": functions,
        "routes": [{"path": "/", "function": "front"}],
    }
    with App(stage, manifest) as app:
        yield app


def ask(app, *arguments, status=0):
    done = offpath(*arguments, env={"OFFPATH_STATE_DIR": str(app.state)})
    assert done.returncode == status, done.stderr
    return done.stdout or done.stderr


def test_a_known_delay_is_in_the_right_hop_and_the_hops_add_up(app):
    [trace] = json.loads(ask(app, "trace", "/?slow", "--json"))
    took = [(it["end"] - it["start"], it["kind"], it["name"]) for it in trace["hops"]]
    assert max(took)[1:] == ("function", "back")
    assert max(took)[0] >= 0.2e9
    assert sum(it[0] for it in took) == pytest.approx(trace["client_ns"], rel=0.1)
    assert {it[1] for it in took} >= {"gateway", "channel", "fabric", "queue", "function"}
    assert "the client saw" in ask(app, "trace", "/")


def test_a_gateway_with_tls_is_traced(stage, up):
    functions = {"echo": {"command": ["offpath-echo"]}}
    routes = [{"path": "/", "function": "echo"}]
    app = up({"functions": functions, "routes": routes, "gateway": {"tls": stage.tls()}})
    assert json.loads(ask(app, "trace", "/", "--data", "x", "--json"))[0]["status"] == 200


def test_a_tunnel_that_fails_says_why():
    tunnel = ["sh", "-c", "echo forwarding is disabled >&2; exit 255"]
    with pytest.raises(OffpathError, match="over SSH: forwarding is disabled"):
        traced_request.send({"url": "http://127.0.0.1:1", "tunnel": tunnel}, "/", None, None, [])


def test_a_caller_s_trace_is_continued_and_exported(app, tmp_path):
    for flags, id_ in ("00", TRACE[::-1]), ("01", TRACE):
        app.request("/?mine", headers={"traceparent": f"00-{id_}-{SPAN}-{flags}"})
    eventually(lambda: TRACE in ask(app, "trace"))
    assert TRACE[::-1] not in ask(app, "trace")

    ask(app, "trace", TRACE, "--otlp", tmp_path / "otlp", "--perfetto", tmp_path / "perfetto")
    resources = json.loads((tmp_path / "otlp").read_text())["resourceSpans"]
    spans = [span for it in resources for scope in it["scopeSpans"] for span in scope["spans"]]
    assert {it["traceId"] for it in spans} == {TRACE}
    assert {it["parentSpanId"] for it in spans} - {it["spanId"] for it in spans} == {SPAN}
    events = json.loads((tmp_path / "perfetto").read_text())["traceEvents"]
    [back] = [it["tid"] for it in events if it["args"].get("name") == "back"]
    assert "function" in {it["name"] for it in events if it.get("tid") == back and it.get("dur")}


def test_logs_are_filtered_by_function_and_by_request(app):
    app.request("/?earlier")
    [trace] = json.loads(ask(app, "trace", "/?this", "--json"))
    assert "front has earlier" in ask(app, "logs", "front")
    assert "front has" not in ask(app, "logs", "back")
    [line] = ask(app, "logs", "--request", trace["id"]).splitlines()
    assert line.endswith("front has this")
    assert "it has back, front" in ask(app, "logs", "frnt", status=2).replace(
        "front, back", "back, front"
    )


def test_a_502_names_the_hop_that_failed(app):
    response = app.request("/?fail")
    assert response.status == 502
    assert b"function back on node b" in response.body


def test_a_fan_out_wider_than_the_pool_waits(app):
    assert app.request("/?many").body == b"%d" % sum(range(600))
    app.assert_idle()


def test_a_function_keeps_to_its_cpus(app):
    assert os.sched_getaffinity(app.pids()["back"]) == {0}
