"""`offpath verbs`, which `offpath-verbs` carries out."""

import os
import signal
from typing import Annotated

import typer

from offpath import installation

#: The program parses its own arguments, and has its own help.
PASS_THROUGH = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def verbs(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Profile RDMA's control plane, and run programs with the verbs cache."""
    program = installation.program("offpath-verbs")
    # Python ignores these two, and a program under `exec` would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *(arguments or [])])
