"""What the doctor has found."""

from dataclasses import dataclass
from typing import Literal

#: `absent` is for what only some figures use, and they do without.
State = Literal["ok", "absent", "FAILED"]


@dataclass(frozen=True)
class Finding:
    machine: str
    check: str
    state: State
    detail: str
    cure: str = ""


def trouble(machine: str, check: str, why: object, cure: str, state: State = "FAILED") -> Finding:
    """`why` may bring a cure of its own, after a semicolon."""
    first, _, more = str(why).partition("\n")
    cause, _, own = first.partition("; ")
    return Finding(machine, check, state, f"{cause}\n{more}".strip(), own or cure)
