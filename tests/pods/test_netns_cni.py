"""hetero-netns as a chained CNI plugin, called as containerd calls it."""

import json

import pytest

from harness import eventually
from split_pods import (
    INBOUND,
    INTERCEPT,
    Machine,
    assert_refused,
    assert_talk,
    netns,
    original_destination,
)

pytestmark = pytest.mark.root


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def previous(space):
    return {"cniVersion": "1.0.0", "ips": [{"address": f"{space.address}/24"}], "dns": {}}


def call(command, node, space, annotations, namespace="shop", **changes):
    """The exit status, and what the plugin has printed."""
    config = {
        "cniVersion": "1.0.0",
        "name": "pods",
        "type": "offpath-netns",
        "stateDir": str(node.state),
        "prevResult": previous(space),
    }
    if annotations is not None:
        named = {f"heteropod.offpath/{name}": value for name, value in annotations.items()}
        config["runtimeConfig"] = {"io.kubernetes.cri.pod-annotations": named}
    environment = {
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": f"sandbox-{space.pid}",
        "CNI_NETNS": str(space.path),
        "CNI_IFNAME": "eth0",
        "CNI_ARGS": f"IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME=web",
    }
    done = netns(env=environment, input=json.dumps(config | changes))
    return done.returncode, json.loads(done.stdout or "null")


def test_add_joins_the_halves_and_del_parts_them(machine):
    pod, other = machine.start().pod(), machine.space()
    before = pod.dpu.settings()
    host = machine.host, pod.host, {"pair": pod.name, "side": "host"}
    dpu = machine.dpu, pod.dpu, {"pair": pod.name, "side": "dpu", "intercept": INTERCEPT}
    assert call("CHECK", *host)[0] == 1
    for half in (dpu, host, host):
        assert call("ADD", *half) == (0, previous(half[1]))
        assert call("CHECK", *half) == (0, None)
    proxy = pod.await_joined().dpu.serve(INBOUND)
    other.connect(pod.address, 80)
    assert original_destination(pod.dpu.accept(proxy)) == (pod.address, 80)

    # That of an earlier sandbox of the same pod takes nothing from this one.
    assert call("DEL", machine.dpu, other, dpu[2]) == (0, None)
    assert machine.dpu.pairs()[pod.name]["state"] == "joined"
    for annotations in (None, dpu[2]):
        assert call("DEL", machine.dpu, pod.dpu, annotations) == (0, None)
        assert pod.dpu.settings() == before
    machine.host.await_state(pod.name, "waiting")


def test_a_dpu_half_has_no_way_round_the_pod_s_network_policies(machine):
    pod, other = machine.start().pod(), machine.space()
    listeners = pod.dpu.serve(80), other.serve(80)
    assert call("ADD", machine.dpu, pod.dpu, {"pair": pod.name, "side": "dpu"})[0] == 0
    assert_refused(pod.dpu, other.address, 80)
    assert_refused(other, pod.dpu.address, 80)

    assert call("ADD", machine.host, pod.host, {"pair": pod.name, "side": "host"})[0] == 0
    pod.await_joined().await_ports(dpu=["tcp/80"])
    assert_refused(other, pod.dpu.address, 80)
    sly = pod.dpu.socket()
    sly.bind((pod.dpu.address, 0))
    with pytest.raises(ConnectionRefusedError):
        sly.connect((other.address, 80))
    assert_talk(other.connect(pod.address, 80), pod.dpu.accept(listeners[0]))
    pod.dpu.connect(other.address, 80)
    assert other.accept(listeners[1]).getpeername()[0] == pod.address


def test_without_the_daemon_only_adding_a_half_fails(machine):
    space, half = machine.space(), {"pair": "p", "side": "host"}
    before = space.settings()
    for annotations in (None, {}, {"intercept": "nonsense", "side": "dpu"}):
        assert call("ADD", machine.host, space, annotations) == (0, previous(space))
        for command in ("CHECK", "DEL", "GC", "STATUS"):
            assert call(command, machine.host, space, annotations) == (0, None)
    assert space.settings() == before
    status, error = call("ADD", machine.host, space, half)
    assert (status, error["code"]) == (1, 11)
    assert call("DEL", machine.host, space, half) == (0, None)
    assert "1.0.0" in call("VERSION", machine.host, space, None)[1]["supportedVersions"]


def test_a_pod_of_another_kubernetes_namespace_cannot_be_the_other_half(machine):
    pod = machine.start().pod()
    call("ADD", machine.host, pod.host, {"pair": "p", "side": "host"})
    call("ADD", machine.dpu, pod.dpu, {"pair": "p", "side": "dpu"}, namespace="theirs")
    for node, half in zip(machine.nodes, (pod.host, pod.dpu), strict=True):
        error = eventually(lambda node=node: node.pairs()["p"]["error"])
        assert "different Kubernetes namespaces" in error
        assert node.ask("status", "p").returncode == 1
        assert "hetero0" not in half.run("ip", "link")


def test_bad_annotations_and_configurations_are_refused_with_their_cure(machine):
    machine.host.start_daemon()
    space, half = machine.space(), {"pair": "p", "side": "host"}
    for annotations, changes, code, cause in [
        ({"pair": "p"}, {}, 7, "needs heteropod.offpath/side"),
        (half | {"pair": "a b"}, {}, 7, "cannot name a pair"),
        (half | {"side": "gpu"}, {}, 7, "use `host` or `dpu`"),
        (half | {"intercept": "inbound=1"}, {}, 7, "outbound is missing"),
        (half | {"side": "dpu"}, {}, 100, "run it on a dpu node"),
        (half, {"prevResult": None}, 7, "list it after"),
        (half, {"cniVersion": "0.2.0"}, 1, "use one of"),
        (half, {"stateDir": 3}, 6, "not a CNI configuration"),
    ]:
        status, error = call("ADD", machine.host, space, annotations, **changes)
        assert (status, error["code"], cause in error["msg"]) == (1, code, True), error
    assert machine.host.pairs() == {}
