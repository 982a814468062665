"""hetero-socket against kernel TCP: the same calls must give the same bytes, ends and errors.

Each scenario is acted out on the kernel, and then under `offpath-socket exec` with a broker of its
own, on connections that have first been brought to shared memory. The second run fails at the first
line where its transcript differs. To see one:

    pytest tests/sockets/test_socket_differential.py -k 'half_closing and two' -s
"""

import pytest

from brokers import Broker
from differential import ends, puppets
from differential.puppets import Machine, Theatre
from differential.scenarios import SCENARIOS
from differential.scripts import BRIEF_WARM_UP, EVERY, LONG_WARM_UP, WALKS, perform
from harness import eventually


def cases():
    long = [*WALKS][10:]
    for name, scenario in EVERY.items():
        for layout in ["two"] if scenario.needs_two_processes else ["one", "two"]:
            warm_ups = [BRIEF_WARM_UP] + [LONG_WARM_UP] * (scenario.stall != "0s")
            for warm_up in warm_ups:
                is_usual = warm_up == warm_ups[-1 if layout == "two" else 0]
                marks = [pytest.mark.full] * (name in long or not is_usual)
                yield pytest.param(
                    scenario, layout == "one", warm_up, id=f"{name}-{layout}-{warm_up}", marks=marks
                )


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return puppets.build(tmp_path_factory.mktemp("puppet"))


def here(puppet, broker=None):
    return [Machine(puppet, broker.prefix if broker else ())] * 2


@pytest.mark.parametrize(("scenario", "is_one_process", "warm_up"), list(cases()))
def test_hetero_socket_does_as_the_kernel_does(puppet, scenario, is_one_process, warm_up):
    script = perform(scenario.play, here(puppet), is_one_process).transcript
    print("\n".join(script))
    with Broker("--stall", scenario.stall) as broker:
        fast = perform(scenario.play, here(puppet, broker), is_one_process, script, warm_up)
        least = 0 if scenario.uses_kernel else fast.received
        eventually(lambda: broker.status()["bytes"] >= least, seconds=5)


@pytest.mark.full
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_kernel_does_the_same_every_time(puppet, name):
    script = perform(SCENARIOS[name].play, here(puppet), False).transcript
    perform(SCENARIOS[name].play, here(puppet), False, script=script)


def test_a_stream_in_use_makes_no_system_call(puppet):
    """The server is killed for any but those that carry the test's orders."""
    with (
        Broker("--stall=1h") as broker,
        Theatre(here(puppet, broker), False, None, LONG_WARM_UP) as theatre,
    ):
        a, b = ends.connect(*theatre.cast())
        # Each may have been asked to ring, by the other or by the broker.
        for sender, receiver in (a, b), (b, a):
            assert sender.send(b"!")
            assert receiver.receive(1) == (b"!", None)
        b.puppet.must("confine", 2)
        before = broker.status()["bytes"]
        for _ in range(100):
            assert a.send(b"there")
            assert b.receive(5) == (b"there", None)
            assert b.send(b"back")
            assert a.receive(4) == (b"back", None)
        assert broker.status()["bytes"] == before + 900


def test_bytes_that_nobody_can_pass_on_end_in_a_reset_with_a_message(puppet, capfd):
    with (
        Broker("--stall=1h") as broker,
        Theatre(here(puppet, broker), False, None, BRIEF_WARM_UP) as theatre,
    ):
        a, b = ends.connect(*theatre.cast())
        a.send(b"last words")
        a.puppet.end("kill")
        b.puppet.exec("exec_plain")
        assert b.receive(10) == (b"", "ECONNRESET")
    assert "resetting a connection: 10 bytes are left" in capfd.readouterr().err


def test_a_departure_from_the_script_is_caught(puppet):
    play = SCENARIOS["half_closing"].play
    script = perform(play, here(puppet), False).transcript
    wrong = [line.replace("EPIPE", "ECONNRESET") for line in script]
    with pytest.raises(AssertionError, match=r"kernel TCP gave .* ECONNRESET"):
        perform(play, here(puppet), False, script=wrong)
