"""Whole apps on the channels that are made of TCP sockets."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from checked_load import Load, Relayer, kill_each
from harness import App, eventually

FUNCTIONS = {"front": {"node": "a"}, "side": {"node": "a"}, "back": {"node": "b"}}
CHANNELS = ["tcp", pytest.param("sk-msg", marks=pytest.mark.root)]


def on(channel):
    return {"nodes": ["a", "b"], "network": {"channel": channel, "local_calls": "engine"}}


@pytest.mark.parametrize("channel", CHANNELS)
def test_every_buffer_comes_back_after_the_death_of_each_process(stage, up, channel):
    app = up(stage.probes(FUNCTIONS, **on(channel)), as_nobody=channel != "sk-msg")
    with Load(app, Relayer).running("/front/relay?back") as load:
        kill_each(app, load, [[name] for name in app.pids()])
        kill_each(app, load, [["agent@a", "engine@a"], ["engine@b", "back"]])
    app.assert_idle()


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_stopped_function_blocks_nobody_and_its_unread_requests_come_back(stage, up, channel):
    app = up(stage.probes(FUNCTIONS, **on(channel)), as_nobody=channel != "sk-msg")
    pids = app.pids()
    os.kill(pids["side"], signal.SIGSTOP)
    with ThreadPoolExecutor(20) as clients:
        try:
            stuck = [clients.submit(app.request, "/side/echo", "unread") for _ in range(20)]
            eventually(lambda: max(app.in_use()) >= len(stuck))
            assert app.request("/front/relay?back", "past").body == b"past"
            # The requests now lie in a channel whose other end is dead.
            os.kill(pids["engine@a"], signal.SIGKILL)
            assert {request.result().status for request in stuck} == {502}
        finally:
            os.kill(pids["side"], signal.SIGCONT)
    eventually(lambda: app.request("/side/echo", "back").body == b"back")
    app.assert_idle()


def test_sk_msg_without_the_privilege_is_refused_with_the_cure(stage):
    app = App(stage, stage.probes(FUNCTIONS, **on("sk-msg")))
    assert app.process.wait(20) != 0
    assert "CAP_BPF" in app.log
    assert "serving" not in app.log
