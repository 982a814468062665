"""hetero-socket against kernel TCP: the same calls must give the same bytes, ends and errors.

Each scenario is acted out on the kernel, and then under `offpath-socket exec` with a broker of its
own, on connections that have first been brought to shared memory. The second run fails at the first
line where its transcript differs. To see one:

    pytest tests/sockets/test_socket_differential.py -k 'half_closing and two' -s
"""

import importlib
from functools import partial

import pytest

from brokers import Broker
from differential import ends, puppets, walks
from differential.puppets import Theatre
from differential.scenarios import SCENARIOS, Scenario
from harness import eventually

for module in ("streams", "endings", "readiness", "sharing", "returns"):
    importlib.import_module(f"differential.{module}")

SEEDS, MORE_SEEDS = range(10), range(10, 200)
#: Round trips. After the long one, the library no longer asks the kernel before each call.
BRIEF_WARM_UP, LONG_WARM_UP = 10, 9000


def cases():
    # In every other walk, the broker returns the connection at some point.
    every = SCENARIOS | {
        f"seed-{it}": Scenario(
            partial(walks.walk, it), uses_kernel=True, stall=["1h", "0s"][it % 2]
        )
        for it in [*SEEDS, *MORE_SEEDS]
    }
    long = {f"seed-{it}" for it in MORE_SEEDS}
    for name, scenario in every.items():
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


def perform(play, *arguments, **options):
    with Theatre(*arguments, **options) as theatre:
        play(theatre)
        theatre.note("the end")
    return theatre


@pytest.mark.parametrize(("scenario", "is_one_process", "warm_up"), list(cases()))
def test_hetero_socket_does_as_the_kernel_does(puppet, scenario, is_one_process, warm_up):
    script = perform(scenario.play, puppet, is_one_process).transcript
    print("\n".join(script))
    with Broker("--stall", scenario.stall) as broker:
        fast = perform(scenario.play, puppet, is_one_process, broker.prefix, script, warm_up)
        least = 0 if scenario.uses_kernel else fast.received
        eventually(lambda: broker.status()["bytes"] >= least, seconds=5)


@pytest.mark.full
@pytest.mark.parametrize("name", SCENARIOS)
def test_the_kernel_does_the_same_every_time(puppet, name):
    script = perform(SCENARIOS[name].play, puppet, False).transcript
    perform(SCENARIOS[name].play, puppet, False, script=script)


def test_a_stream_in_use_makes_no_system_call(puppet):
    """The server is killed for any but those that carry the test's orders."""
    with (
        Broker("--stall=1h") as broker,
        Theatre(puppet, False, broker.prefix, None, LONG_WARM_UP) as theatre,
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
        Theatre(puppet, False, broker.prefix, None, BRIEF_WARM_UP) as theatre,
    ):
        a, b = ends.connect(*theatre.cast())
        a.send(b"last words")
        a.puppet.end("kill")
        b.puppet.exec("exec_plain")
        assert b.receive(10) == (b"", "ECONNRESET")
    assert "resetting a connection: 10 bytes are left" in capfd.readouterr().err


def test_a_departure_from_the_script_is_caught(puppet):
    play = SCENARIOS["half_closing"].play
    script = perform(play, puppet, False).transcript
    wrong = [line.replace("EPIPE", "ECONNRESET") for line in script]
    with pytest.raises(AssertionError, match=r"kernel TCP gave .* ECONNRESET"):
        perform(play, puppet, False, script=wrong)
