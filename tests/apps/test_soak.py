"""The app that uses everything, while its processes are killed, stopped and blocked at random."""

import os
import random
import re
import signal
import time
from collections import defaultdict
from contextlib import suppress
from itertools import cycle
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
        blockable = stage.evaluators(
            {"blockable": {"tenant": "shop", "node": "back", "replicas": 2}}
        )
        manifest["functions"] |= blockable["functions"]
        hurried = {"path": "/hurried", "function": "blockable", "deadline": "1s"}
        manifest["routes"] += [*blockable["routes"], hurried]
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
    # The supervisor holds a status request's descriptors for a moment after it has answered.
    samples = []
    for _ in range(10):
        samples.append(
            {name: len([*Path(f"/proc/{it}/fd").iterdir()]) for name, it in named.items()}
        )
        time.sleep(0.03)
    # `offpath logs` keeps each line, and 64 bytes about it in a vector that doubles as it grows.
    history_kib = (len(app.log) + 2 * 64 * app.log.count("\n")) / 1024
    return {
        "processes": len(family),
        "descriptors": {name: min(counts[name] for counts in samples) for name in named},
        "kib": {
            "supervisor": overload.private_kib(family[:1]) - history_kib,
            "all": overload.private_kib(family),
        },
    }


def block(app):
    """Returns the process whose handler will never return."""
    mark = time.monotonic_ns()
    source = f"print({mark}, os.getpid()) or time.sleep(1e6)"
    assert app.request("/hurried", source).status == 504
    pid = int(eventually(lambda: re.search(rf"{mark} (\d+)", app.log))[1])
    assert pid not in {app.evaluate("blockable", "os.getpid()") for _ in range(4)}
    return pid


@pytest.mark.parametrize(
    "seconds", [15, pytest.param(600, marks=[pytest.mark.full, pytest.mark.timeout(800)])]
)
def test_random_faults_cause_no_wrong_reply_and_leak_nothing(app, seconds):
    chance, before = random.Random(seconds), at_rest(app)
    #: By fault and process, the seconds until a client had been through the whole app again.
    outages = defaultdict(list)
    faults = cycle([signal.SIGKILL, signal.SIGSTOP, None, signal.SIGKILL])
    with Load(app, Customer).running("/order?cake=1", seconds + 60) as load:
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(chance.uniform(1, 3))
            name, pid = chance.choice(sorted(it for it in app.pids().items() if it[1]))
            if number := next(faults):
                # An elastic replica may have retired meanwhile.
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
                outages[number.name, name].append(round(load.await_service(20), 3))
            else:
                pid = block(app)
            eventually(lambda: not is_running(pid) and app.status()["ready"])  # noqa: B023
            load.await_service(20)
    after = at_rest(app)
    print(*sorted(outages.items()), f"from {before} to {after}", sep="\n")
    assert sum(map(len, outages.values())) >= seconds / 12
    assert after.pop("kib") == pytest.approx(before.pop("kib"), rel=0.1)
    assert after == before
