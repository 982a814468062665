"""`offpath vm`."""

from pathlib import Path
from typing import Annotated

import typer

from offpath.base import prerequisites

app = typer.Typer(no_args_is_help=True, help="A virtual lab that boots the Debian images.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The lab's folder.", readable=False)]


@app.command()
def up(folder: Folder) -> None:
    """Boot two servers and their arm64 DPUs, and print the path of their inventory."""
    from offpath.targets.vm.lab import control

    prerequisites.provide("stack", "netns", "images", "guests", "dpu", "deploy")
    print(control.up(folder))


@app.command()
def down(folder: Folder) -> None:
    """End the lab's machines, which keep nothing."""
    from offpath.targets.vm.lab import control

    control.down(folder)
