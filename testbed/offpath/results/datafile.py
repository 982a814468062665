"""`data.csv`: the raw samples, safe to open in a spreadsheet and readable after one saved them."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path

from offpath.errors import OffpathError, UsageError
from offpath.results.samples import Sample

#: A spreadsheet would run text that starts with one of these, so it is stored behind a `'`.
_RISKY = ("=", "+", "-", "@", "\t", "\r", "'")


def _number(text: str) -> int | float | None:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return None


def _cell(value: object) -> object:
    if isinstance(value, str) and (
        value.lstrip(" ").startswith(_RISKY) or _number(value) is not None
    ):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


def _value(cell: str) -> object:
    number = _number(cell)
    return cell.removeprefix("'") if number is None else number


def record(file: Path, samples: Iterable[Sample]) -> None:
    """Writes each sample as it is taken, so that an interrupted experiment keeps what it has."""
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer, columns = csv.writer(stream), None
        for sample in samples:
            if columns is None:
                columns = list(sample)
                writer.writerow(map(_cell, columns))
            if extra := sample.keys() - set(columns):
                raise OffpathError(f"a sample has `{min(extra)}`, which the first one lacks")
            writer.writerow(_cell(sample.get(column, "")) for column in columns)
            stream.flush()
        os.fsync(stream.fileno())
    if columns is None:
        raise OffpathError("the experiment took no samples")


def read(file: Path, known: Iterable[str] = (), is_whole: bool = True) -> list[Sample]:
    """Headings that are `known` in another case get that spelling back.

    Unless the file `is_whole`, its last line may have been cut short, and is then left out.
    """
    try:
        text = file.read_bytes().decode("utf-8-sig", "strict" if is_whole else "replace")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise UsageError(f"cannot read {file}: {cause}") from error
    lines = (text if is_whole else text[: text.rfind("\n") + 1]).splitlines(keepends=True)
    delimiter = max(",;\t", key=lines[0].count) if lines else ","
    reader = csv.reader(lines, delimiter=delimiter)
    spelling = {name.lower(): name for name in known}
    header = [name.removeprefix("'") for name in next(reader, [])]
    header = [
        it if it in spelling.values() else spelling.get(it.strip().lower(), it) for it in header
    ]
    samples: list[Sample] = []
    for row in filter(any, reader):
        if len(row) != len(header):
            cause = f"has {len(row)} cells under {len(header)} headings"
            raise UsageError(f"{file}:{reader.line_num}: {cause}")
        samples.append(dict(zip(header, map(_value, row), strict=True)))
    return samples
