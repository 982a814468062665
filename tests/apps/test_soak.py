"""The app that uses everything, while its processes are killed and stopped at random."""

import os
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from checked_load import Load, Shopper
from harness import descendants, eventually, is_running
from offpath import apps
from offpath.lab import overload, servers
from offpath.targets import Local

pytestmark = [pytest.mark.lambdas, pytest.mark.usefixtures("lambda_runtime")]


class Customer(Shopper):
    def visit(self, ask):
        count = (1000 * self.number + next(self.turns)) % 10_000
        assert ask("/order", None, {}, 200) == "We have tea, coffee and cake.\n"
        assert ask(f"/order?tea={count}", None, {}, 200) == f"{count} tea: {300 * count} cents\n"
        assert ask("/order?ale=1", None, {}, 404) == "we have no ale\n"
        assert "an order looks like" in ask(f"/order?tea={count}x", None, {}, 400)
        assert ask("/summary", f"0 {count} 10000", {}, 200) == f"median {count}\n"
        assert ask("/notice", None, {}, 200) == "ok"


@pytest.fixture
def app(stage, up, runc, tmp_path):
    with Local(tmp_path) as target:
        manifest = apps.check(stage.example("together"))
        notices = servers.nginx_origin(target, "notices")
        manifest["functions"]["notice"]["env"] = {"NOTICES": notices.address}
        yield up(manifest, as_nobody=False)


def at_rest(app):
    """After the same brief load each time, so that a process that has just started is warm too."""
    with Load(app, Customer).running("/order?cake=1") as load:
        for _ in range(50):
            load.await_service(20)
    app.assert_idle()
    eventually(lambda: app.status()["ready"])
    eventually(lambda: not any(map(app.status()["elastic"][0].get, ["serving", "stopping"])))
    time.sleep(1)
    family = [app.process.pid, *descendants(app.process.pid)]
    assert all(map(is_running, family))
    named = {"supervisor": app.process.pid, **app.pids()}
    return {
        "processes": len(family),
        "descriptors": {
            name: len([*Path(f"/proc/{it}/fd").iterdir()]) for name, it in named.items()
        },
        "kib": {
            "supervisor": overload.private_kib(family[:1]),
            "all": overload.private_kib(family),
        },
    }


@pytest.mark.parametrize(
    "seconds", [15, pytest.param(600, marks=[pytest.mark.full, pytest.mark.timeout(800)])]
)
def test_random_kills_cause_no_wrong_reply_and_leak_nothing(app, seconds):
    chance, before, kills = random.Random(seconds), at_rest(app), 0
    with Load(app, Customer).running("/order?cake=1", seconds + 60) as load:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(chance.uniform(1, 3))
            name, pid = chance.choice(sorted(it for it in app.pids().items() if it[1]))
            number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            print(number.name, name)
            # An elastic replica may have retired meanwhile.
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                kills += 1
            eventually(lambda: not is_running(pid))  # noqa: B023
            load.await_service(20)
    after = at_rest(app)
    print(f"{kills} kills, from {before} to {after}")
    assert kills >= seconds / 8
    assert after.pop("kib") == pytest.approx(before.pop("kib"), rel=0.1)
    assert after == before
