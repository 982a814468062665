"""Functions on several nodes, and apps with many functions or nodes."""

import os
import random
import signal
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import eventually

NODES = ["a", "b", "c"]
ECHO = {"command": ["offpath-echo"]}
COUNTING = """\
from offpath.function import Function
Function().serve(lambda it: str(len(bytes(it.payload).split())))
"""
COUNT = {"command": ["python3", "-c", COUNTING]}
CODE = """\
import os, time, zlib
from offpath.function import Function, Response

async def handle(request):
    if request.caller == "gateway" and request.http().body:
        return Response(str(zlib.crc32(request.http().body)))
    time.sleep(0.01)
    return Response(str(os.getpid())) if request.caller == "gateway" else str(os.getpid())

Function().serve(handle)
"""


@pytest.fixture(params=["ingress", "b"])
def spread(request, stage, up):
    """`who` is on every node, and takes one request at a time."""
    app = stage.probes({"caller": {"node": "b"}}, nodes=NODES, gateway={"node": request.param})
    app["functions"]["who"] = {"command": ["python3", "-c", CODE], "nodes": NODES}
    app["routes"].append({"path": "/", "function": "who"})
    app = up(app)
    eventually(lambda: len(set(served(app, 12))) == len(NODES))
    return app


def served(app, count, clients=6):
    """The names of the processes that answer."""
    names = {str(pid).encode(): name for name, pid in app.pids().items()}
    with ThreadPoolExecutor(clients) as pool:
        return [names.get(it.body, it.status) for it in pool.map(app.request, ["/"] * count)]


def rings(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("offpath-ring")


def test_a_lone_call_stays_on_its_node_and_many_spread(spread):
    pids = {node: str(spread.pids()[f"who@{node}"]) for node in NODES}
    assert [spread.json("/caller/call", [["who", ""]]) for _ in range(5)] == [[pids["b"]]] * 5
    assert Counter(spread.json("/caller/call", [["who", ""]] * 9)).keys() == set(pids.values())
    spread.assert_idle()


def test_a_long_body_stays_with_the_instance_that_took_its_head(spread):
    bodies = [random.Random(it).randbytes(300_000) for it in range(6)]
    with ThreadPoolExecutor(6) as pool:
        sums = [int(it.body) for it in pool.map(lambda it: spread.request("/", it), bodies)]
    assert sums == [zlib.crc32(it) for it in bodies]


def test_a_node_s_death_loses_only_the_calls_in_flight(spread):
    doomed = [pid for name, pid in spread.pids().items() if name.endswith("@c")]
    killer = threading.Timer(0.1, lambda: [os.kill(it, signal.SIGKILL) for it in doomed])
    killer.start()
    failed = [it for it in served(spread, 150) if it in {502, 503, 504}]
    killer.join()
    assert len(failed) <= 6
    eventually(lambda: set(served(spread, 12)) == {f"who@{it}" for it in NODES})


def test_rings_are_made_on_first_use_and_idle_ones_still_wake(stage, up):
    app = stage.probes({"front": {}, "back": {}})
    names = [f"count{it}" for it in range(24)]
    app["functions"] |= dict.fromkeys(names, COUNT) | {"echo": ECHO}
    app["routes"] += [{"path": "/", "function": "echo"}]
    app = up(app)
    front, back = (app.pids()[it] for it in ("front", "back"))
    assert app.request("/front/echo?a").body == b"a"
    assert rings(front) == 1
    for _ in range(3):
        assert app.json("/front/call", [[it, "a b"] for it in names]) == ["2"] * len(names)
        for _ in range(10):
            time.sleep(0.003)
            assert app.json("/front/call", [["back", ";b"]]) == ["b"]
        assert app.request("/?c").body == b"c"
    assert (rings(front), rings(back)) == (2 + len(names), 2)


def test_a_first_call_takes_the_engine_while_the_agent_is_silent(stage, up):
    app = up(stage.probes({"front": {}, "back": {}}))
    pids = app.pids()
    os.kill(pids["agent@worker"], signal.SIGSTOP)
    try:
        assert app.json("/front/call", [["back", ";b"]]) == ["b"]
    finally:
        os.kill(pids["agent@worker"], signal.SIGCONT)
    eventually(lambda: rings(pids["front"]) == 2)


def test_a_busy_pair_among_many_nodes_goes_on_as_credits_are_lent_and_returned(stage, up):
    nodes = [f"n{it}" for it in range(12)]
    app = stage.probes({"front": {"node": "n0"}}, nodes=nodes)
    app["functions"] |= {"everywhere": ECHO | {"nodes": nodes}, "far": COUNT | {"node": "n1"}}
    app = up(app | {"tenants": {"default": {"buffers": 256, "buffer_size": 4096}}})
    calls = [["far", "a " * it] for it in range(100)]
    for _ in range(3):
        assert app.json("/front/call", calls) == [str(it) for it in range(100)]
        time.sleep(0.05)
    app.assert_idle()
