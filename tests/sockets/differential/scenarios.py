"""The register of scenarios. Each takes a theatre, and leaves its transcript there."""

from functools import partial

from differential.ends import connect

SCENARIOS = {}


def scenario(*variants, needs_two_processes=False):
    """Registers a function of a client and a server puppet, once for each variant if it has any."""

    def register(function):
        def play(arguments, theatre):
            function(*theatre.cast(), *arguments)

        for arguments in [(it,) for it in variants] or [()]:
            name = "-".join([function.__name__, *map(str, arguments)])
            assert name not in SCENARIOS, name
            SCENARIOS[name] = partial(play, arguments), needs_two_processes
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
