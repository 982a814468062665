"""The run directory, which is the only record of a run.

An experiment is finished once its `result.json` exists, and that is written last.
"""

import fcntl
import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offpath.base.errors import UsageError
from offpath.results import claims, datafile
from offpath.results.columns import Columns
from offpath.results.samples import Samples

FORMAT_VERSION = 1
RUNS = Path("runs")
MANIFEST, RESULT, DATA = "manifest.json", "result.json", "data.csv"
#: What is known of a result while its samples are being taken.
UNDER_WAY = ".under-way.json"
#: An id is also a path within the run.
ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)
_REQUIRED = {"started": str, "target": str, "machine": dict, "parameters": dict}


def partial(file: Path) -> Path:
    return file.with_name(f".partial-{file.name}")


def commit(file: Path) -> None:
    """Puts `partial(file)` in its place. After any crash the file is as it was, or whole."""
    with partial(file).open("rb") as stream:
        os.fsync(stream.fileno())
    partial(file).replace(file)


def write_text(file: Path, text: str) -> None:
    try:
        partial(file).write_text(text, encoding="utf-8", errors="backslashreplace")
        commit(file)
    finally:
        partial(file).unlink(missing_ok=True)


def write_json(file: Path, value: object) -> None:
    write_text(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(file: Path) -> dict[str, Any]:
    try:
        value = json.loads(file.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file} is not JSON: {error}") from error
    if not isinstance(value, dict):
        raise UsageError(f"{file} should hold a JSON object")
    return value


def has_earlier_rule(result: Mapping[str, Any]) -> bool:
    """Whether its verdicts are not those that today's rule and definition would give."""
    is_old = result.get("rule", 1) < claims.RULE or result.get("redefined", False)
    return bool(result["status"] == "ok" and is_old)


def new_directory() -> Path:
    return RUNS / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.getpid()}"


def latest_directory() -> Path:
    found = max(RUNS.glob(f"*/{MANIFEST}"), key=lambda it: it.stat().st_mtime, default=None)
    if found is None:
        raise UsageError(f"there is no run under {RUNS.absolute()}; name its folder with --out")
    return found.parent


@contextmanager
def lock(directory: Path) -> Iterator[None]:
    """Keeps other writers out of a folder, which it makes if need be."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        handle = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise UsageError(f"cannot use {directory} for the run: {error.strerror}") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another offpath is writing to {directory}; wait for it") from None
        yield
    finally:
        os.close(handle)


@dataclass(frozen=True)
class Run:
    directory: Path
    manifest: dict[str, Any]

    @classmethod
    def create(cls, directory: Path, facts: Mapping[str, Any]) -> "Run":
        if set(directory.iterdir()) - {partial(directory / MANIFEST)}:
            cure = "give another --out" + (", or --resume" * (directory / MANIFEST).exists())
            raise UsageError(f"{directory} is not empty; a run never overwrites, so {cure}")
        run = cls(directory.absolute(), {"format_version": FORMAT_VERSION, **facts})
        run.save()
        return run

    @classmethod
    def open(cls, directory: Path) -> "Run":
        file = directory / MANIFEST
        if not file.is_file():
            raise UsageError(f"{directory} is not a run: it has no {MANIFEST}")
        manifest = read_json(file)
        version = manifest.get("format_version")
        if type(version) is not int or version < 1:
            raise UsageError(f"{file} has no format_version, so it is not a run's")
        if version > FORMAT_VERSION:
            raise UsageError(
                f"{directory} is a run in format version {version}, and this Offpath reads up to "
                f"version {FORMAT_VERSION}; upgrade it"
            )
        for key, kind in _REQUIRED.items():
            if not isinstance(manifest.get(key), kind):
                raise UsageError(f"{file} is damaged: `{key}` is missing or of the wrong kind")
        for id_, parameters in manifest["parameters"].items():
            if not ID.fullmatch(id_) or not isinstance(parameters, dict):
                raise UsageError(f"{file} is damaged: {id_!r} is no experiment with parameters")
        return cls(directory.absolute(), manifest)

    def save(self) -> None:
        write_json(self.directory / MANIFEST, self.manifest)

    @property
    def ids(self) -> list[str]:
        return list(self.manifest["parameters"])

    def result(self, id_: str) -> dict[str, Any] | None:
        """None unless the experiment has finished."""
        file = self.directory / id_ / RESULT
        if not file.exists():
            return None
        result = read_json(file)
        if not {"id", "status", "fidelity", "claims"} <= result.keys():
            raise UsageError(f"{file} is damaged: it needs id, status, fidelity and claims")
        return result

    def is_ok(self, id_: str) -> bool:
        return (self.result(id_) or {}).get("status") == "ok"

    def samples(self, id_: str) -> Samples:
        """As many as were taken."""
        file, result = self.directory / id_ / DATA, self.result(id_) or {}
        if not self.is_ok(id_) and not file.exists():
            return Samples([])
        columns = Columns(result.get("axes", []), result.get("measures", []))
        return Samples(datafile.read(file, result.get("columns", []), self.is_ok(id_), columns))

    def columns(self, id_: str, samples: Samples) -> Columns:
        result = self.result(id_) or {}
        first = next(iter(samples), {})
        return Columns.of(first, result.get("axes", ()), result.get("measures", ()))

    def set_aside(self, id_: str) -> None:
        """Moves what an earlier attempt left out of the way of the next, and keeps it."""
        if (self.directory / id_).exists():
            names = (self.directory / ".attempts" / f"{id_}.{it}" for it in itertools.count(1))
            place = next(name for name in names if not name.exists())
            place.parent.mkdir(parents=True, exist_ok=True)
            (self.directory / id_).rename(place)
