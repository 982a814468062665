"""Every scenario and walk, and a performance of one."""

import importlib
from functools import partial

from differential import walks
from differential.puppets import Theatre
from differential.scenarios import SCENARIOS, Scenario

for module in ("streams", "endings", "readiness", "sharing", "returns"):
    importlib.import_module(f"differential.{module}")

#: Round trips. After the long one, the library no longer asks the kernel before each call.
BRIEF_WARM_UP, LONG_WARM_UP = 10, 9000
# In every other walk, the broker returns the connection at some point.
WALKS = {
    f"seed-{it}": Scenario(partial(walks.walk, it), uses_kernel=True, stall=["1h", "0s"][it % 2])
    for it in range(200)
}
EVERY = SCENARIOS | WALKS


def perform(play, *arguments, **options):
    with Theatre(*arguments, **options) as theatre:
        play(theatre)
        theatre.note("the end")
    return theatre
