"""How tenants share the link between two real engines."""

import os
import shutil
import signal
import time
from statistics import fmean

import pytest

from harness import at_a_breakpoint, eventually, offpath
from offpath import installation
from offpath.lab import load
from offpath.results.samples import jain
from offpath.targets import Local, Service

pytestmark = pytest.mark.quiet

KIB = 1024
WEIGHTS = {"heavy": 6, "light": 1, "middle": 2}
SIZES = {"heavy": 8 * KIB, "light": 32 * KIB, "middle": 16 * KIB}
IN_FLIGHT = {"heavy": 4096, "light": 512, "middle": 1024}
TOLERANCE = 0.03
#: What Linux lets a process run before another's turn, on a small machine.
TIME_SLICE_US = 3000
WARM_UP_S = 0.5
STEP_S = 0.25


@pytest.fixture
def deploy(stage, up, tmp_path):
    """Starts an app whose tenants each have room for their own load, and gives its clients."""
    shutil.copy(installation.binaries() / load.PROGRAM, stage.path)

    def deploy(weights=WEIGHTS, sizes=SIZES, in_flight=IN_FLIGHT, twins=(), **network):
        tenants = {it: load.Tenant(sizes[it], in_flight[it], weights[it]) for it in weights}
        manifest = load.app(tenants, **network)
        for name in twins:
            manifest["functions"][name] = manifest["functions"]["heavy-client"]
            manifest["routes"].append({"path": f"/{name}", "function": name, "deadline": "10m"})
        app = up(manifest)
        return app, load.Clients(target, Service(f"http://{app.address}"))

    with Local(tmp_path) as target:
        yield deploy


def orders(seconds, names=WEIGHTS, sizes=SIZES, in_flight=IN_FLIGHT):
    return {
        name: load.Workload(sizes[name], [(seconds, in_flight[name])], WARM_UP_S) for name in names
    }


def assert_backlogged(reports):
    """The scheduler decides only among queues that stand at the link. A tenant's does if it takes
    longer to pass than its client or server may be kept from running."""
    for name, report in reports.items():
        assert report.errors == 0, (name, report.first_error)
        assert report.p50_us > TIME_SLICE_US, f"{name} needs more in flight on so fast a machine"


def shares(amounts):
    return {name: amount / sum(amounts.values()) for name, amount in amounts.items()}


def byte_shares(reports, sizes=SIZES):
    assert_backlogged(reports)
    return shares({name: report.rps * sizes[name] for name, report in reports.items()})


def by_weight(weights):
    return pytest.approx(shares(weights), rel=TOLERANCE)


@pytest.mark.parametrize("cores", [1, 2])
def test_bytes_are_shared_by_weight_whatever_the_message_sizes(deploy, cores):
    app, clients = deploy(cores=cores)
    assert byte_shares(clients.run_together(orders(2))) == by_weight(WEIGHTS)
    app.assert_idle()


def test_fcfs_shares_by_bytes_in_flight_and_not_by_weight(deploy):
    _, clients = deploy(scheduler="fcfs")
    found = byte_shares(clients.run_together(orders(2)))
    assert found != by_weight(WEIGHTS)
    offered = shares({name: SIZES[name] * IN_FLIGHT[name] for name in WEIGHTS})
    assert found == pytest.approx(offered, rel=0.15)


def test_an_idle_tenant_s_share_goes_to_the_others(deploy):
    _, clients = deploy()
    others = {name: WEIGHTS[name] for name in ("light", "middle")}
    # The heavy tenant runs in every second period, so that drift hits both kinds alike. Each
    # period's first step is for its queue to fill or drain.
    periods = 8
    plan = {
        name: load.Workload(SIZES[name], [(STEP_S, IN_FLIGHT[name])] * 2 * periods, WARM_UP_S)
        for name in others
    }
    steps = [(STEP_S, IN_FLIGHT["heavy"])] * 2 + [(STEP_S, 0)] * 2
    plan["heavy"] = load.Workload(SIZES["heavy"], steps * (periods // 2), WARM_UP_S)
    reports = clients.run_together(plan)
    assert_backlogged(reports)
    busy, idle = (
        {name: SIZES[name] * fmean(reports[name].counts[first::4]) for name in others}
        for first in (1, 3)
    )
    assert shares(idle) == by_weight(others)
    # They go from a third of the link to all of it. Were the share kept for its owner, they would
    # gain nothing; the rest is room for a machine whose speed varies.
    assert sum(idle.values()) > 1.5 * sum(busy.values())


@pytest.mark.full
def test_64_equal_tenants_get_equal_shares_whatever_they_offer(deploy):
    weights = {f"tenant{index}": 1 for index in range(64)}
    sizes = {name: (4 + 4 * (index % 2)) * KIB for index, name in enumerate(weights)}
    in_flight = {name: 64 * (1 + index % 3) for index, name in enumerate(weights)}
    assert jain([sizes[name] * in_flight[name] for name in weights]) < 0.8
    _, clients = deploy(weights, sizes, in_flight)
    reports = clients.run_together(orders(3, weights, sizes, in_flight))
    assert jain(list(byte_shares(reports, sizes).values())) >= 0.99


@pytest.mark.parametrize("scheduler", ["dwrr", pytest.param("fcfs", marks=pytest.mark.full)])
def test_a_tenant_that_stops_receiving_blocks_nobody_else(deploy, scheduler):
    # One client's calls take only half of a pool, so it takes several to fill the server's.
    twins = ("second", "third")
    app, clients = deploy(in_flight=IN_FLIGHT | {"heavy": 16}, twins=twins, scheduler=scheduler)
    server = app.pids()["heavy-server"]
    others = {name: WEIGHTS[name] for name in ("light", "middle")}

    def is_jammed():
        """Its pool at the server is full of unread requests, and more wait at the clients."""
        pools = [it for it in app.status()["pools"] if it["tenant"] == "heavy"]
        used = {it["node"]: it["in_use"] / it["total"] for it in pools}
        return used["worker2"] > 3 / 4 and used["worker1"] > 1 / 8

    with at_a_breakpoint(server):
        clients.start({it: load.Workload(SIZES["heavy"], [(2, 1024)]) for it in ("heavy", *twins)})
        eventually(is_jammed)
        reports = clients.run_together(orders(2, others))
        assert is_jammed()
    found = byte_shares(reports)
    if scheduler == "dwrr":
        assert found == by_weight(others)
    assert [clients.report(it).rps for it in ("heavy", *twins)] == [0, 0, 0]
    assert clients.run_together(orders(0.2, ["heavy"], in_flight={"heavy": 8}))["heavy"].rps > 0
    app.assert_idle()


def change_midway(clients, in_flight, steps, change):
    """Calls `change` during one unbroken run. Gives the steps before and after it, and reports."""
    start = clients.start(
        {name: load.Workload(SIZES[name], [(STEP_S, it)] * steps) for name, it in in_flight.items()}
    )

    def step_now():
        return int((time.monotonic() - start) / STEP_S)

    eventually(lambda: step_now() >= 8)
    before = slice(2, step_now() - 1)
    change()
    after = slice(step_now() + 2, steps)
    return before, after, {name: clients.report(name) for name in in_flight}


def test_a_weight_changes_under_load_and_survives_the_engines(deploy):
    weights = {"light": 1, "middle": 2}
    changed = weights | {"light": 5}
    in_flight = {"light": 1024, "middle": 1024}
    app, clients = deploy(weights, in_flight=in_flight)

    def set_weight(weight):
        offpath("weight", "light", weight, env={"OFFPATH_STATE_DIR": str(app.state)}, check=True)

    # On a busy machine the command can take longer to start than a short run lasts.
    for steps in (24, 120):
        before, after, reports = change_midway(clients, in_flight, steps, lambda: set_weight(5))
        if after.start <= steps - 4:
            break
        set_weight(1)
    else:
        pytest.fail("the command took so long that the load had ended")
    assert_backlogged(reports)
    for period, expected in [(before, weights), (after, changed)]:
        served = {name: SIZES[name] * sum(reports[name].counts[period]) for name in weights}
        assert shares(served) == by_weight(expected)

    # Either engine alone would keep the shares, since an echo crosses both.
    engines = {it["name"]: it["pid"] for it in app.status()["processes"] if it["role"] == "engine"}
    assert len(engines) == 2
    for pid in engines.values():
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: all(app.pids()[name] not in {pid, None} for name, pid in engines.items()))
    for name in weights:
        eventually(lambda name=name: app.request(f"/{name}?clock").status == 200)
    probe = {name: load.Workload(SIZES[name], [(STEP_S, 1)]) for name in weights}
    eventually(lambda: not any(it.errors for it in clients.run_together(probe).values()))
    reports = clients.run_together(orders(1.5, weights, in_flight=in_flight))
    assert byte_shares(reports) == by_weight(changed)
