"""A process that hangs is treated as one that died, and one that is only slow is left alone."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from checked_load import Load, Shopper
from harness import at_a_breakpoint, eventually, hang_a_thread, is_running

BLOCK = "time.sleep(1e6)"


def hurried(manifest, function="f"):
    """With a second route to the function, `/hurried`, that waits only briefly."""
    manifest["routes"].append({"path": "/hurried", "function": function, "deadline": "300ms"})
    return manifest


def restarts(app):
    return {it["name"]: it["restarts"] for it in app.status()["processes"] if it["restarts"]}


@pytest.mark.parametrize(
    ("replicas", "gateway"),
    [
        ({"replicas": 3}, "ingress"),
        ({"replicas": 3}, "worker"),
        ({"scale": {"min": 3}}, "ingress"),
    ],
    ids=["through the engine", "called directly", "elastic"],
)
def test_a_blocked_replica_is_passed_over_at_once_and_then_replaced(stage, up, replicas, gateway):
    app = up(hurried(stage.evaluators({"f": replicas}, gateway={"node": gateway})))
    before = {pid for name, pid in app.pids().items() if name.startswith("f.")}
    with ThreadPoolExecutor() as pool:
        blocked = pool.submit(app.request, "/hurried", f"print(os.getpid()) or {BLOCK}")
        [hung] = eventually(lambda: [pid for pid in before if f": {pid}\n" in app.log])
        assert {app.evaluate("f", "os.getpid()") for _ in range(30)} == before - {hung}
        assert blocked.result().status == 504
    eventually(lambda: not is_running(hung) and restarts(app) and app.status()["ready"])
    assert list(restarts(app).values()) == [1]
    assert "hangs: a handler has blocked it beyond its deadline; replacing it" in app.log
    eventually(lambda: len({app.evaluate("f", "os.getpid()") for _ in range(30)}) == 3)
    app.assert_idle()


def test_a_function_that_hangs_does_not_take_its_caller_along(stage, up):
    app = up(hurried(stage.evaluators({"front": {}, "back": {}}), "front"))
    assert app.request("/hurried", f"function.call('back', {BLOCK!r}).wait()").status == 504
    assert eventually(lambda: restarts(app)) == {"back": 1}
    eventually(lambda: app.request("/hurried", "function.call('back', '1')").status == 200)
    assert restarts(app) == {"back": 1}


def test_slow_handlers_are_left_alone(stage, up):
    """Each takes longer than a hung one is given, while other requests expire at it."""
    manifest = stage.evaluators({"blocking": {}, "waiting": {}, "told": {}, "debugged": {}})
    names = list(manifest["functions"])
    for route in manifest["routes"]:
        route["deadline"] = "20s"
    manifest["routes"] += [{"path": f"/{it}", "function": it, "deadline": "50ms"} for it in names]
    app = up(manifest)
    assert app.request("/waiting", "asyncio.sleep(1e6)").status == 504
    app.evaluate("blocking", "function.send('told', 'time.sleep(4)')")
    with ThreadPoolExecutor() as pool, at_a_breakpoint(app.pids()["debugged"]):
        slow = pool.submit(app.evaluate, "blocking", "time.sleep(4) or 'done'")
        while not slow.done():
            for name in names:
                app.request(f"/{name}", "0")
        assert slow.result() == "done"
    assert [app.evaluate(name, "1") for name in names] == [1] * 4
    assert restarts(app) == {}


def test_an_async_handler_that_waits_for_ever_is_cancelled_and_its_buffer_freed(stage, up):
    app = up(hurried(stage.evaluators({"f": {}})))
    assert app.request("/hurried", "asyncio.Event().wait()").status == 504
    eventually(lambda: "cancelling a handler" in app.log)
    app.assert_idle()
    assert restarts(app) == {}


@pytest.mark.full
def test_a_function_that_blocks_outside_its_handlers_is_replaced(stage, up):
    app = up(hurried(stage.evaluators({"f": {}})))
    app.evaluate("f", "asyncio.get_running_loop().call_later(0.2, time.sleep, 1e6) and 0")
    eventually(lambda: app.request("/hurried", "0").status == 504)
    eventually(lambda: "runs no handler, and leaves its requests unread" in app.log)
    eventually(lambda: app.request("/hurried", "0").status == 200)


def test_whatever_is_stopped_is_replaced_under_load(stage, up):
    app = up(stage.example("boutique"))
    names = ["cart", "engine@worker1", "agent@worker2", "gateway"]
    with Load(app, Shopper).running("/") as load:
        load.await_service(20)
        stopped = [app.pids()[name] for name in names]
        for pid in stopped:
            os.kill(pid, signal.SIGSTOP)
        eventually(lambda: not app.status()["ready"])
        eventually(lambda: not any(map(is_running, stopped)))
        load.await_service(20)
    assert restarts(app) == dict.fromkeys(names, 1)
    assert "offpath: function cart has been stopped for 3 s; replacing it" in app.log
    app.assert_idle()


@pytest.mark.full
def test_an_engine_is_replaced_when_only_a_thread_of_its_links_hangs(stage, up):
    app = up(stage.evaluators({"f": {}}, network={"cores": 3, "wait": "sleep"}))
    time.sleep(12)
    assert restarts(app) == {}
    [(name, pid)] = [it for it in app.pids().items() if it[0].startswith("engine@")]
    hang_a_thread(pid, "links", until=lambda: f"{name} has not answered for 10 s" in app.log)
    eventually(lambda: app.request("/f/", "0").status == 200)
    assert restarts(app) == {name: 1}
    app.assert_idle()


@pytest.mark.full
def test_a_supervisor_that_was_itself_stopped_blames_nobody(stage, up):
    app = up(stage.example("echo"))
    time.sleep(1)
    app.process.send_signal(signal.SIGSTOP)
    time.sleep(12)
    app.process.send_signal(signal.SIGCONT)
    time.sleep(1)
    assert restarts(app) == {}


def test_a_slow_route_leaves_room_for_the_others(stage, up):
    manifest = stage.evaluators({"f": {}}, tenants={"default": {"buffers": 128}})
    manifest["routes"].append({"path": "/slow", "function": "f", "deadline": "30s"})
    app = up(manifest)
    app.evaluate("f", "setattr(sys, 'gate', asyncio.Event())")
    with ThreadPoolExecutor(120) as pool:
        slow = [pool.submit(app.request, "/slow", "sys.gate.wait()") for _ in range(120)]
        eventually(lambda: any(it.done() for it in slow))
        assert app.evaluate("f", "sys.gate.set() or 'served'") == "served"
        assert {it.result().status for it in slow} == {200, 503}
    app.assert_idle()
