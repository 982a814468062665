"""A run's copy of a user's own experiment: its file, the neighbours that it imports, its manifests.

The copy is a record. Nothing in a run is ever executed.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from offpath import apps

FOLDER = "source"


def read(file: Path) -> dict[Path, bytes]:
    """An experiment's file first, and then the modules beside it that have been imported."""
    files = [file]
    for name, module in list(sys.modules.items()):
        stem = file.parent.joinpath(*name.split("."))
        own = [stem.with_name(f"{stem.name}.py"), stem / "__init__.py"]
        files += [it for it in own if str(it) == vars(module).get("__file__")] if module else []
    return {it: it.read_bytes() for it in files}


def _write(files: Mapping[Path, bytes], folder: Path) -> None:
    """Each keeps its place among the others, and is as private as it was."""
    root = os.path.commonpath([it.resolve().parent for it in files])
    for file, content in files.items():
        copy = folder / file.resolve().relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.touch(0o600 | file.stat().st_mode & 0o066)
        copy.write_bytes(content)


@contextmanager
def kept(files: Mapping[Path, bytes], folder: Path) -> Iterator[None]:
    """Copies these, and the manifests that are read meanwhile, however the block ends."""
    with apps.noting() as manifests:
        try:
            yield
        finally:
            # A target's own scratch files are gone by now.
            lasting = {file: it for file, it in {**files, **manifests}.items() if file.exists()}
            if files and lasting:
                _write(lasting, folder / FOLDER)
