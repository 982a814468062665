"""The register of scenarios. Each takes a theatre, and leaves its transcript there."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from differential.ends import connect


@dataclass(frozen=True)
class Scenario:
    play: Callable
    needs_two_processes: bool = False
    #: Whether some of its bytes are expected to go through the kernel.
    uses_kernel: bool = False
    #: After how long the broker returns a connection that is not read. Most are never to be.
    stall: str = "1h"


SCENARIOS = {}


def scenario(*variants, **options):
    """Registers a function of a client and a server puppet, once for each variant if it has any."""

    def register(function):
        def play(arguments, theatre):
            function(*theatre.cast(), *arguments)

        for arguments in [(it,) for it in variants] or [()]:
            name = "-".join([function.__name__, *map(str, arguments)])
            assert name not in SCENARIOS, name
            SCENARIOS[name] = Scenario(partial(play, arguments), **options)
        return function

    return register


def connected(*variants, **options):
    """Likewise, for a function of a connection's two ends."""

    def register(function):
        def play(client, server, *arguments):
            function(*connect(client, server), *arguments)

        play.__name__ = function.__name__
        scenario(*variants, **options)(play)
        return function

    return register
