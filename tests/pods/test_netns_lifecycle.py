"""Halves and daemons that come and go, and what they leave behind."""

import json
import secrets
import shutil
import signal
import subprocess

import pytest

from harness import eventually
from metrics import Page
from offpath import installation
from split_pods import (
    INBOUND,
    INTERCEPT,
    LINK,
    METRICS,
    OUTBOUND,
    PROXY_UID,
    UDP,
    Machine,
    Space,
    assert_refused,
    assert_taken,
    assert_talk,
    netns,
    original_destination,
)

pytestmark = pytest.mark.root

DAEMON = ["daemon", "--side", "dpu", "--link", LINK]


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def test_a_half_that_leaves_is_as_it_was_and_so_is_the_other(machine):
    pod = machine.start().pod()
    halves = pod.host, pod.dpu
    before = [half.settings() for half in halves]
    pod.join("--intercept", INTERCEPT).dpu.serve(40000)
    pod.await_ports(dpu=["tcp/40000"])
    assert all(half.settings() != it for half, it in zip(halves, before, strict=True))

    machine.host.do("leave", pod.name)
    assert pod.host.settings() == before[0]
    pod.host.serve(40000)
    machine.dpu.await_state(pod.name, "waiting")
    assert pod.dpu.run("nft", "list", "ruleset") == ""
    assert machine.dpu.ask("status", pod.name).returncode == 1
    machine.dpu.do("leave", pod.name)
    assert pod.dpu.settings() == before[1]
    for node in machine.nodes:
        assert [it.name for it in node.state.iterdir()] == ["socket"]


def test_a_half_whose_namespace_ends_is_dropped_and_can_be_replaced(machine):
    pod = machine.start().pod().join()
    app = pod.host.serve(80)
    pod.dpu.serve(81)
    pod.await_ports(host=["tcp/80"], dpu=["tcp/81"])
    pod.dpu.end()
    machine.host.await_state(pod.name, "waiting")
    assert machine.dpu.pairs() == {}
    pod.host.serve(81)

    pod.dpu = machine.space()
    machine.dpu.do("join", pod.name, pod.dpu.path)
    pod.await_joined()
    assert_talk(pod.dpu.connect("127.0.0.1", 80), pod.host.accept(app))


@pytest.mark.parametrize("side", ["host", "dpu"])
def test_traffic_outlives_a_daemon_and_its_successor_catches_up(machine, side):
    machine.start("--grace", "60")
    pod, gone = machine.pod().join("--intercept", INTERCEPT), machine.pod().join()
    node, other = machine.nodes if side == "host" else reversed(machine.nodes)
    near, far = (pod.host, pod.dpu) if side == "host" else (pod.dpu, pod.host)
    listener, closed_near, closed_far = far.serve(80), near.serve(81), far.serve(82)
    pod.await_ports(**{node.side: ["tcp/81"], other.side: ["tcp/80", "tcp/82"]})
    connection = near.connect("127.0.0.1", 80), far.accept(listener)
    rules = near.run("nft", "--terse", "list", "ruleset") + near.run("ip", "link")

    node.kill_daemon()
    other.await_state(pod.name, "unconfirmed")
    assert_talk(*connection)
    assert_talk(near.connect("127.0.0.1", 80), far.accept(listener))
    closed_near.close()
    closed_far.close()
    new_near, new_far = near.serve(83), far.serve(84)
    getattr(gone, side).end()

    node.start_daemon("--grace", "60")
    pod.await_joined()
    pod.await_ports(**{node.side: ["tcp/83"], other.side: ["tcp/80", "tcp/84"]})
    assert near.run("nft", "--terse", "list", "ruleset") + near.run("ip", "link") == rules
    assert_talk(*connection)
    assert_talk(far.connect("127.0.0.1", 83), near.accept(new_near))
    assert_talk(near.connect("127.0.0.1", 84), far.accept(new_far))
    assert_taken(near, 80)
    own = near.serve(82)
    assert_talk(near.connect("127.0.0.1", 82), near.accept(own))
    assert list(node.pairs()) == [pod.name]
    other.await_state(gone.name, "waiting")


def test_a_daemon_that_dies_while_it_joins_leaves_its_successor_no_stray_rule(machine, tmp_path):
    pod = machine.pod()
    before = pod.host.settings()
    # This one kills its caller as soon as it has put the table in place.
    fatal = tmp_path / "bin/nft"
    fatal.parent.mkdir()
    real = installation.which("nft")
    fatal.write_text(f'#!/bin/sh\n{real} "$@"\n[ "$1" = --version ] || kill -9 $PPID\n')
    fatal.chmod(0o755)
    machine.dpu.start_daemon()
    machine.host.start_daemon(path=fatal.parent)
    machine.host.do("join", pod.name, pod.host.path)
    machine.dpu.do("join", pod.name, pod.dpu.path)
    assert machine.host.daemon.wait(20) == -signal.SIGKILL
    assert "hetero0" in pod.host.run("nft", "list", "ruleset")

    machine.host.start_daemon()
    pod.await_joined()
    machine.host.do("leave", pod.name)
    assert pod.host.settings() == before


def test_without_its_dpu_a_half_waits_lets_nothing_past_the_proxy_and_joins_again(machine):
    machine.start("--grace", "0.2")
    meshed, plain, other = machine.pod(), machine.pod(), machine.space()
    waiting = {}
    for pod, options in ((meshed, ["--intercept", INTERCEPT]), (plain, [])):
        machine.host.do("join", pod.name, pod.host.path, *options)
        waiting[pod] = pod.host.settings()
        pod.join(*options)
    assert "table" not in waiting[plain].replace("table local", "")
    proxy, _, _ = meshed.dpu.serve(OUTBOUND), meshed.host.serve(80), other.serve(80)
    plain.dpu.serve(81)
    plain.await_ports(dpu=["tcp/81"])

    # The host hears nothing of this, as when a DPU loses power.
    machine.dpu.ip("address flush dev pcie")
    for pod, settings in waiting.items():
        for node in machine.nodes:
            node.await_state(pod.name, "waiting")
        assert pod.host.settings() == settings
    assert not machine.host.status()["linked"]
    plain.host.serve(81).close()
    assert_refused(meshed.host, other.address, 80)
    assert_refused(other, meshed.address, 80)
    page = machine.host.call(lambda: Page(f"http://{METRICS}/metrics"))
    assert page.sum("netns_link_up") == 0
    assert page.sum("netns_disconnects_total") == 1
    assert page.sum("netns_pairs", state="waiting") == 2

    machine.dpu.ip("address add 10.2.0.2/24 dev pcie")
    meshed.await_joined().host.connect(other.address, 80)
    assert original_destination(meshed.dpu.accept(proxy)) == (other.address, 80)
    page = machine.host.call(lambda: Page(f"http://{METRICS}/metrics"))
    assert page.sum("netns_ports", pair=meshed.name, held="remote") == 1
    check = [installation.which("promtool"), "check", "metrics"]
    subprocess.run(check, input=page.text, text=True, check=True)


def test_a_host_half_alone_is_intercepted_by_a_proxy_of_its_own(machine):
    machine.host.start_daemon()
    pod, other = machine.space(), machine.space()
    machine.host.do("join", "whole", pod.path, "--intercept", INTERCEPT)
    inbound, outbound, outside = pod.serve(INBOUND), pod.serve(OUTBOUND), other.serve(443)
    other.connect(pod.address, 80)
    assert original_destination(pod.accept(inbound)) == (pod.address, 80)
    pod.connect(other.address, 443)
    assert original_destination(pod.accept(outbound)) == (other.address, 443)
    assert_talk(pod.connect(other.address, 443, uid=PROXY_UID), other.accept(outside))
    assert_refused(other, pod.address, INBOUND)


def test_a_join_that_fails_is_reported_undone_and_tried_again(machine):
    pod = machine.start().pod()
    with machine.dpu.serve(int(LINK.partition(":")[2]), kind=UDP):
        machine.dpu.do("join", pod.name, pod.dpu.path)
        before = pod.dpu.settings()
        machine.host.do("join", pod.name, pod.host.path)
        eventually(lambda: machine.dpu.pairs()[pod.name]["error"])
        assert "Address already in use" in machine.dpu.ask("status", pod.name).stdout
        assert machine.host.ask("status", pod.name).returncode == 1
        eventually(lambda: pod.dpu.settings() == before)
    pod.await_joined()
    assert machine.dpu.pairs()[pod.name]["error"] is None


def test_daemons_with_different_keys_join_nothing(machine, tmp_path):
    machine.host.key = tmp_path / "another"
    machine.host.key.write_text(secrets.token_hex(32))
    pod = machine.start().pod()
    machine.host.do("join", pod.name, pod.host.path)
    machine.dpu.do("join", pod.name, pod.dpu.path)
    eventually(lambda: "another cluster key" in machine.host.log.read_text())
    for node in machine.nodes:
        assert not node.status()["linked"]
        assert node.pairs()[pod.name]["state"] == "waiting"

    # Nor does a stranger that says nothing, or nonsense, keep the right host out.
    machine.host.connect("10.2.0.2", 7479)
    machine.host.connect("10.2.0.2", 7479).sendall(b"\x05\x00hello")
    machine.host.kill_daemon()
    shutil.copy(machine.dpu.key, machine.host.key)
    machine.host.start_daemon()
    pod.await_joined()


def test_bad_requests_name_the_cause_and_change_nothing(machine, tmp_path):
    pod, bare, node = machine.start().pod().join(), Space(machine), machine.host
    join = ["join", "new", bare.path]
    before = json.dumps(node.status()), bare.settings()
    for arguments, status, cause in [
        (["join", "a;b", bare.path], 2, "cannot name a pair"),
        (["join", "../up", bare.path], 2, "cannot name a pair"),
        ([*join, "--intercept", "inbound=1,outbound=2"], 2, "uid is missing"),
        ([*join, "--intercept", "inbound=65536,outbound=2,uid=3"], 2, "from 1 to 65535"),
        ([*join, "--intercept", f"{INTERCEPT},uid=0"], 2, "uid is given twice"),
        ([*join, "--intercept", f"{INTERCEPT}; flush ruleset"], 2, "uid is not a number"),
        ([*join, "--intercept", INTERCEPT], 1, "needs the pod's address"),
        ([*join, "--address", "127.0.0.1"], 1, "cannot be a pod's address"),
        (["join", "new", tmp_path / "missing"], 1, "no network namespace at"),
        (["join", "new", node.key], 1, "no network namespace at"),
        (["join", "new", node.path], 1, "the node's own"),
        (["join", "new", pod.host.path], 1, f"already a half of {pod.name}"),
        (["join", pod.name, bare.path], 1, "already has its host half"),
        (["leave", "new"], 1, "no half of new"),
        (["status", "new"], 1, "no half of new"),
        (["status", "--wait", "nan"], 2, "number of seconds"),
    ]:
        done = node.ask(*arguments)
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    assert (json.dumps(node.status()), bare.settings()) == before
    assert "start `offpath-netns daemon`" in netns("status", "--state-dir", tmp_path).stderr


def test_a_daemon_that_cannot_work_says_why(machine, tmp_path):
    machine.dpu.start_daemon()
    (tmp_path / "short").write_text("abc")
    key, state = ["--key-file", machine.dpu.key], ["--state-dir", tmp_path / "second"]
    for arguments, environment, status, cause in [
        (["--key-file", tmp_path / "short", *state], {}, 2, "64 hexadecimal digits"),
        (["--key-file", tmp_path / "missing", *state], {}, 2, "cannot be read"),
        ([*key, *state], {"PATH": str(tmp_path)}, 1, "install iproute2"),
        ([*key, *state, "--cgroup", tmp_path], {}, 1, "a folder of cgroup2"),
        ([*key, "--state-dir", machine.dpu.state], {}, 1, "a daemon already runs"),
        ([*key, *state], {}, 1, f"cannot listen at {LINK}"),
    ]:
        done = machine.dpu.call(lambda a=arguments, e=environment: netns(*DAEMON, *a, env=e))
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    machine.dpu.do("status")
