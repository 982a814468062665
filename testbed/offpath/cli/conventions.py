"""The options, the output and the handing over that commands have in common."""

import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from offpath import installation
from offpath.base import prerequisites

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TargetName = Annotated[
    str, typer.Option("--target", help="Where to run: auto, local, vm or an inventory file.")
]
Deployed = Annotated[
    str, typer.Option("--target", help="An inventory file, for the app deployed on it.")
]
RunDirectory = Annotated[Path, typer.Argument(help="The folder of a run.", readable=False)]
ManifestFile = Annotated[Path, typer.Argument(help="An app manifest.", readable=False)]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    width = None if sys.stdout.isatty() else 1000
    lines = Console(markup=False, emoji=False, width=width).render_lines(table, pad=False)
    print("\n".join("".join(part.text for part in line).rstrip() for line in lines))


def become(program: str, arguments: Sequence[str], has_our_path: bool = True) -> NoReturn:
    """Replaces this process with one of the stack's programs."""
    prerequisites.provide(*prerequisites.parts_with([program]))
    path = installation.program(program)
    # Python ignores these two, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execve(path, [path, *arguments], installation.environment() if has_our_path else os.environ)
