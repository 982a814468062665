"""`offpath verbs`, which `offpath-verbs` carries out."""

from typing import Annotated

import typer

from offpath.cli.conventions import become

#: The program parses its own arguments, and has its own help.
PASS_THROUGH = {
    "allow_interspersed_args": False,
    "ignore_unknown_options": True,
    "help_option_names": [],
}


def verbs(arguments: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Profile RDMA's control plane, and run programs with the verbs cache."""
    become("offpath-verbs", arguments or [], has_our_path=False)
