"""Folders as they travel to the machines. The same files always give the same bytes."""

import io
import os
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from offpath.base import packages
from offpath.base.errors import UsageError

MAX_BYTES = 256 << 20
MAX_FILES = 20_000
LEFT_OUT = {".git", "__pycache__"}


def _walk(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        found = sorted(Path(it) for it in entries if it.name not in LEFT_OUT)
    # A virtual environment is of no use on another machine.
    for path in (it for it in found if not os.path.exists(it / "pyvenv.cfg")):  # noqa: PTH110
        yield path
        if path.is_dir() and not path.is_symlink():
            yield from _walk(path)


def listing(folder: Path, without: Collection[Path] = ()) -> dict[str, Path]:
    """What is in `folder`, by relative path."""
    found, size, barred = {}, 0, {path.resolve() for path in without}
    folder = folder.resolve()
    for path in _walk(folder):
        if barred.isdisjoint([path, *path.parents]):
            found[str(path.relative_to(folder))] = path
            size += path.lstat().st_size
        if size > MAX_BYTES or len(found) > MAX_FILES:
            raise UsageError(
                f"{folder} is copied to the machines, but it holds over {MAX_BYTES >> 20} MiB or"
                f" {MAX_FILES} files; give the app a folder of its own"
            )
    return found


def pack(files: Mapping[str, Path]) -> bytes:
    """A tar file in which all is root's, and anybody may read what they can get to."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, path in files.items():
            entry = tarfile.TarInfo(name)
            # The epoch itself would draw a warning from tar.
            entry.mtime, entry.mode = 1, 0o755 if path.lstat().st_mode & 0o100 else 0o644
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                tar.addfile(entry)
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
                tar.addfile(entry)
            elif path.is_file():
                entry.size = path.stat().st_size
                with path.open("rb") as content:
                    tar.addfile(entry, content)
    return packed.getvalue()


def folder(path: Path, without: Collection[Path], pythons: Collection[str]) -> dict[str, Path]:
    """Its `listing`, and the packages that it needs on those versions of Python."""
    files = listing(path, without)
    return files | packages.gather(files, pythons)


def app(manifest: Path, without: Collection[Path], pythons: Collection[str] = ()) -> bytes:
    """The manifest's folder, with the manifest itself as `app.toml`."""
    return pack(folder(manifest.parent, without, pythons) | {"app.toml": manifest.resolve()})


def difference(old: bytes, new: bytes) -> bytes:
    """What one tar file has that is not in the other, so that no other file seems to change."""
    packed = io.BytesIO()
    with (
        tarfile.open(fileobj=io.BytesIO(old)) as before,
        tarfile.open(fileobj=io.BytesIO(new)) as after,
        tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        known = {it.tobuf(): old[it.offset_data : it.offset_data + it.size] for it in before}
        for entry in after:
            content = new[entry.offset_data : entry.offset_data + entry.size]
            if known.get(entry.tobuf()) != content:
                tar.addfile(entry, io.BytesIO(content))
    return packed.getvalue()
