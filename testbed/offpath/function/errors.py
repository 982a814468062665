"""How a call fails."""

from enum import IntEnum

from offpath.function.native import GATEWAY, describe


class Status(IntEnum):
    """Why a call failed. `docs/functions.md` says which are safe to retry."""

    DEADLINE = 1
    UNAVAILABLE = 2
    LOST = 3
    OVERLOADED = 4
    EXHAUSTED = 5
    TOO_LARGE = 6
    DENIED = 7
    FAILED = 8
    UNKNOWN_FUNCTION = 9
    DETACHED = 10
    DOWNSTREAM = 11


class CallError(Exception):
    """One that escapes a handler ends that handler's request with the same status."""

    def __init__(self, status: int, subject: str = "", culprit: int = GATEWAY) -> None:
        self.status, self._culprit = Status(status), culprit
        super().__init__(f"{subject}: {describe(status)}" if subject else describe(status))
