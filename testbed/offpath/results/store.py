"""The run directory, which is the only record of a run."""

import csv
import hashlib
import json
import os
import subprocess
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from offpath import __version__, installation
from offpath.errors import OffpathError, UsageError
from offpath.results.samples import Sample
from offpath.targets import Target

FORMAT_VERSION = 1
LOCK_FILES = ["Cargo.lock", "flake.lock", "ci/constraints.txt"]
#: A spreadsheet would run text that starts with one of these, so it is stored behind a `'`.
_RISKY = ("=", "+", "-", "@", "\t", "\r", "'")


def write_text(file: Path, text: str) -> None:
    """Whenever the writer dies, the file is either as it was or whole."""
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(file)


def write_json(file: Path, value: object) -> None:
    write_text(file, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(file: Path) -> dict[str, Any]:
    value: dict[str, Any] = json.loads(file.read_bytes())
    return value


def _revision() -> str | None:
    """The commit, with `-dirty` if the checkout has changed since."""
    if not (installation.root() / ".git").exists() or not installation.which("git"):
        return os.environ.get("OFFPATH_REVISION")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    done = subprocess.run(command, cwd=installation.root(), capture_output=True, text=True)
    return done.stdout.strip() or None


def _new_directory(out: Path | None, started: datetime) -> Path:
    directory = (out or Path("runs", f"{started:%Y%m%d-%H%M%S}-{os.getpid()}")).absolute()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        is_empty = not any(directory.iterdir())
    except OSError as error:
        raise UsageError(f"cannot use {directory} for the run: {error.strerror}") from error
    if not is_empty:
        raise UsageError(f"{directory} is not empty; a run never overwrites, so give another --out")
    return directory


def create(
    out: Path | None,
    target: type[Target],
    quick: bool,
    seed: int,
    parameters: Mapping[str, Mapping[str, Any]],
) -> Path:
    """Makes a run directory with its `manifest.json`. `parameters` are by experiment."""
    started = datetime.now(UTC)
    directory = _new_directory(out, started)
    locks = {name: installation.root() / name for name in LOCK_FILES}
    manifest = {
        "format_version": FORMAT_VERSION,
        "offpath_version": __version__,
        "started": started.isoformat(timespec="seconds"),
        "git_revision": _revision(),
        "lock_hashes": {
            name: hashlib.sha256(file.read_bytes()).hexdigest()
            for name, file in locks.items()
            if file.exists()
        },
        "machine": target.machine(),
        "target": target.name,
        "quick": quick,
        "seed": seed,
        "parameters": parameters,
    }
    write_json(directory / "manifest.json", manifest)
    return directory


def _number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _cell(value: object) -> object:
    if isinstance(value, str) and (value.startswith(_RISKY) or _number(value) is not None):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


def _value(cell: str) -> object:
    number = _number(cell)
    return cell.removeprefix("'") if number is None else number


def record(file: Path, samples: Iterable[Sample]) -> None:
    """Writes each sample as it is taken, so that an interrupted experiment keeps what it has."""
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = None
        for sample in samples:
            if writer is None:
                writer = csv.DictWriter(stream, list(sample))
                writer.writeheader()
            writer.writerow({column: _cell(value) for column, value in sample.items()})
            stream.flush()
    if writer is None:
        raise OffpathError("the experiment took no samples")


def read_samples(file: Path) -> list[Sample]:
    with file.open(newline="", encoding="utf-8-sig") as stream:
        return [{key: _value(cell) for key, cell in row.items()} for row in csv.DictReader(stream)]
