"""An image's folder, which appears whole or not at all."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offpath.base.errors import UsageError

INDEX = "image.json"


def _check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder; name another with --out")
    ours: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError):
        ours = {INDEX, *json.loads((folder / INDEX).read_bytes())["files"]}
    if foreign := {it.name for it in folder.iterdir()} - ours:
        raise UsageError(
            f"{folder} would be replaced, but {min(foreign)} in it is no part of an image;"
            " move that away, or name another folder with --out"
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    folder = folder.resolve()
    _check_replaceable(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        beside = Path(tempfile.mkdtemp(prefix=".offpath-", suffix=".partial", dir=folder.parent))
    except OSError as error:
        raise UsageError(f"cannot write {folder}: {error.strerror}") from None
    new, old = beside / "new", beside / "old"
    try:
        new.mkdir()
        yield new
        _check_replaceable(folder)
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(beside)
