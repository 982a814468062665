"""hetero-socket against kernel TCP: the same calls must give the same bytes, ends and errors.

Each scenario is acted out on the kernel, and then under `offpath-socket exec` with a broker of its
own. The second run fails at the first line where its transcript differs. To see one:

    pytest tests/sockets/test_socket_differential.py -k 'half_closing and two' -s
"""

import importlib
import json
import subprocess
import uuid
from functools import partial

import pytest

from differential import puppets, walks
from differential.puppets import Theatre
from differential.scenarios import SCENARIOS
from harness import eventually
from offpath import installation

for module in ("streams", "endings", "readiness", "sharing"):
    importlib.import_module(f"differential.{module}")

SEEDS, MORE_SEEDS = range(10), range(10, 200)
PROGRAM = installation.binaries() / "offpath-socket"


def cases():
    every = SCENARIOS | {
        f"seed-{it}": (partial(walks.walk, it), False) for it in [*SEEDS, *MORE_SEEDS]
    }
    long = {f"seed-{it}" for it in MORE_SEEDS}
    for name, (play, needs_two_processes) in every.items():
        marks = [pytest.mark.full] * (name in long)
        for layout in ["two"] if needs_two_processes else ["one", "two"]:
            yield pytest.param(play, layout == "one", id=f"{name}-{layout}", marks=marks)


every_case = pytest.mark.parametrize(("play", "is_one_process"), list(cases()))


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    return puppets.build(tmp_path_factory.mktemp("puppet"))


@pytest.fixture
def broker():
    address = f"@offpath-test-{uuid.uuid4()}"
    command = [PROGRAM, "broker", "--listen", address]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, **streams) as process:
        try:
            assert any("ready" in line for line in process.stdout)
            yield address
            assert process.poll() is None, process.stdout.read()
        finally:
            process.kill()


def carried(broker):
    return json.loads(subprocess.check_output([PROGRAM, "status", "--broker", broker]))["bytes"]


def perform(play, *arguments, **options):
    with Theatre(*arguments, **options) as theatre:
        play(theatre)
        theatre.note("the end")
    return theatre


@every_case
def test_hetero_socket_does_as_the_kernel_does(puppet, broker, play, is_one_process):
    script = perform(play, puppet, is_one_process).transcript
    print("\n".join(script))
    prefix = [PROGRAM, "exec", "--broker", broker, "--"]
    fast = perform(play, puppet, is_one_process, prefix, script)
    eventually(lambda: carried(broker) >= fast.received, seconds=5)


@pytest.mark.full
@every_case
def test_the_kernel_does_the_same_every_time(puppet, play, is_one_process):
    script = perform(play, puppet, is_one_process).transcript
    perform(play, puppet, is_one_process, script=script)


def test_a_departure_from_the_script_is_caught(puppet):
    play, _ = SCENARIOS["half_closing"]
    script = perform(play, puppet, False).transcript
    wrong = [line.replace("EPIPE", "ECONNRESET") for line in script]
    with pytest.raises(AssertionError, match=r"kernel TCP gave .* ECONNRESET"):
        perform(play, puppet, False, script=wrong)
