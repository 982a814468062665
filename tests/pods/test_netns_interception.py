"""What interception takes and spares, in both IP versions, and who gets a contested port."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import eventually
from split_pods import (
    INBOUND,
    INTERCEPT,
    OUTBOUND,
    PROXY_UID,
    Machine,
    assert_refused,
    assert_talk,
    original_destination,
)

pytestmark = pytest.mark.root

#: After this a bind gives up waiting for the other side.
PATIENCE_S = 0.1


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("netns")) as machine:
        yield machine.start()


def dual_stack(machine):
    pod = machine.pod()
    for half in (pod.host, pod.dpu):
        half.add_ipv6()
    return pod


def test_ipv6_is_intercepted_both_ways_and_the_proxy_speaks_as_the_pod(machine):
    pod, other = dual_stack(machine), machine.space().add_ipv6()
    before, address = pod.dpu.settings(), pod.host.address6
    pod.join("--intercept", INTERCEPT)
    inbound, outbound = (pod.dpu.serve(it, "::") for it in (INBOUND, OUTBOUND))
    app, outside = pod.host.serve(80, "::"), other.serve(443, "::")
    pod.await_ports(host=["tcp/80"], dpu=[f"tcp/{INBOUND}", f"tcp/{OUTBOUND}"])

    for space, to, proxy in (
        (other, (address, 80), inbound),
        (pod.host, (other.address6, 443), outbound),
    ):
        client, taken = space.connect(*to), pod.dpu.accept(proxy)
        assert original_destination(taken) == to
        assert_talk(client, taken)
    assert_refused(other, address, INBOUND)

    client, server = pod.dpu.connect(other.address6, 443, uid=PROXY_UID), other.accept(outside)
    assert server.getpeername()[0] == address
    assert_talk(client, server)
    # As Istio's proxy calls its app.
    client = pod.dpu.socket(host="::", uid=PROXY_UID)
    client.bind(("::6", 0))
    client.connect((address, 80))
    assert_talk(client, pod.host.accept(app))

    machine.dpu.do("leave", pod.name)
    assert pod.dpu.settings() == before


@pytest.mark.parametrize(("field", "any_"), [("address", "0.0.0.0"), ("address6", "::")])
@pytest.mark.parametrize("is_joined", [True, False])
def test_what_is_excluded_passes_the_proxy_by(machine, field, any_, is_joined):
    pod, other, spared = dual_stack(machine), *(machine.space().add_ipv6() for _ in range(2))
    networks = f"{spared.address}/32,{spared.address6}"
    rule = f"{INTERCEPT},exclude_inbound=81,82,exclude_outbound=444,exclude_networks={networks}"
    if is_joined:
        pod.join("--intercept", rule)
    else:
        machine.host.do("join", pod.name, pod.host.path, "--intercept", rule)
    sidecar, address = pod.dpu if is_joined else pod.host, getattr(pod.host, field)
    listeners = {81: (pod.host, pod.host.serve(81, any_)), 82: (sidecar, sidecar.serve(82, any_))}
    pod.host.serve(80, any_)
    if is_joined:
        pod.await_ports(host=["tcp/80", "tcp/81"], dpu=["tcp/82"])

    for port, (half, listener) in listeners.items():
        assert_talk(other.connect(address, port), half.accept(listener))
    for space, port in (other, 444), (spared, 443):
        listener = space.serve(port, any_)
        assert_talk(pod.host.connect(getattr(space, field), port), space.accept(listener))
    # No proxy listens, so all that is intercepted is refused.
    other.serve(443, any_)
    assert_refused(other, address, 80)
    assert_refused(pod.host, getattr(other, field), 443)


@pytest.mark.parametrize("first", [9000, 40000], ids=["the-dpu-settles", "the-host-settles"])
def test_of_two_binds_at_one_instant_only_one_succeeds(machine, first):
    pod, together = machine.pod().join(), threading.Barrier(2)

    def bind(socket, port):
        together.wait()
        began = time.monotonic()
        try:
            socket.bind(("0.0.0.0", port))
        except OSError as error:
            return error.errno, time.monotonic() - began
        return 0, time.monotonic() - began

    answered = []
    with ThreadPoolExecutor(2) as threads:
        for port in range(first, first + 50):
            sockets = [half.socket() for half in (pod.host, pod.dpu)]
            errors, seconds = zip(*threads.map(bind, sockets, [port] * 2), strict=True)
            if max(seconds) < PATIENCE_S:
                answered.append(sorted(errors))
    assert answered
    assert answered == [[0, errno.EADDRINUSE]] * len(answered)
    eventually(lambda: len(machine.host.pairs()[pod.name]["conflicts"]) <= 50 - len(answered))
