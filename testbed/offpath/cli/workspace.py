"""The commands that make a study's folder, and clear away what Offpath has kept."""

import os
import shlex
import shutil
from pathlib import Path
from typing import Annotated

import typer

from offpath import installation
from offpath.base.errors import UsageError

#: In the cache, what is made again in moments.
QUICK = ["library", "packages"]


def init(
    folder: Annotated[Path, typer.Argument(help="Where the study goes.", readable=False)],
) -> None:
    """Write a study that runs as it is: an app, its function and an experiment."""
    models = sorted(filter(Path.is_file, installation.example("study").parent.iterdir()))
    if taken := [it.name for it in models if os.path.lexists(folder / it.name)]:
        raise UsageError(f"{folder} has {taken[0]} already; name another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for model in models:
        shutil.copyfile(model, folder / model.name)
    for verb, name in ("up", "app.toml"), ("run", "experiment.py"):
        print(f"offpath {verb} {shlex.quote(str(folder / name))}")


def clean(
    tools: Annotated[
        bool, typer.Option("--tools", help="Also the programs and guests that were fetched.")
    ] = False,
) -> None:
    """Remove what Offpath has cached. Runs, keys and your own files stay."""
    folders = [installation.cache() / it for it in QUICK]
    if tools:
        folders += [
            installation.build_root() / "target" / it for it in ("tools", "vm", "hosts", "lib")
        ]
    for folder in filter(Path.is_dir, folders):
        size = sum(it.lstat().st_size for it in folder.rglob("*"))
        shutil.rmtree(folder)
        print(f"removed {folder} ({size / 2**20:,.0f} MiB)")
