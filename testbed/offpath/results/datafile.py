"""`data.csv`: the raw samples, safe to open in a spreadsheet and readable after one saved them."""

import csv
import io
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from offpath.base.errors import OffpathError, UsageError
from offpath.base.text import decode
from offpath.results import numerals
from offpath.results.columns import REPEAT, Columns
from offpath.results.numerals import COMMA, POINT
from offpath.results.samples import Sample

#: A spreadsheet would run text that starts with one of these, so it is stored behind a `'`.
_RISKY = ("=", "+", "-", "@", "\t", "\r", "'")
_DELIMITERS = ",;\t|"
_HEADINGS = re.compile(
    rf'(^|[{_DELIMITERS}])[" ]*{REPEAT}[" ]*([{_DELIMITERS}\r\n]|$)', re.IGNORECASE
)
_GROUPS = re.compile(r"[,'\s]")
#: What a spreadsheet may make of a number: a date, an amount with a unit, or an error of its own.
_SPOILT = re.compile(r"\s*[-+(]?[\d#]")

#: Cells by their headings, by the line that they end on.
_Rows = dict[int, dict[str, str]]


def _cell(value: object) -> object:
    if isinstance(value, str) and (value.lstrip(" ").startswith(_RISKY) or numerals.marks(value)):
        return f"'{value}"
    return f"{value:.6g}" if isinstance(value, float) else value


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


def _table(file: Path, text: str, known: Sequence[str]) -> tuple[str, list[str], _Rows]:
    """Its delimiter, its headings, and the rows below them. A title above them is passed over."""
    spelling = {name.lower(): name for name in known}
    lines = list(io.StringIO(text, newline=""))
    start = next((at for at, line in enumerate(lines) if _HEADINGS.search(line)), 0)
    delimiter = max(_DELIMITERS, key=lines[start].count) if lines else ","
    is_spaced = bool(lines) and f"{delimiter} " in lines[start]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=is_spaced)
    rows = {}
    try:
        for row in filter(lambda cells: "".join(cells).strip(), reader):
            rows[start + reader.line_num] = row
    except csv.Error as error:
        raise UsageError(f"{file}:{start + reader.line_num}: {error}") from error
    header = [name.removeprefix("'") for name in rows.pop(min(rows))] if rows else []
    header = [it if it in known else spelling.get(it.strip().lower(), it) for it in header]
    for line, row in rows.items():
        if len(row) != len(header):
            raise UsageError(f"{file}:{line}: has {len(row)} cells under {len(header)} headings")
    if twice := [it for it in header if it and header.count(it) > 1]:
        raise UsageError(f"{file} has two columns named `{twice[0]}`")
    return (
        delimiter,
        header,
        {
            line: {name: cell for name, cell in zip(header, row, strict=True) if name}
            for line, row in rows.items()
        },
    )


def _decimal_mark(file: Path, delimiter: str, rows: _Rows, axes: Sequence[str]) -> str:
    # Between commas, an axis's "1,2" may be text just as an experiment gave it.
    skipped = axes if delimiter == "," else ()
    lines = {
        it: at
        for at, row in reversed(rows.items())
        for key, it in row.items()
        if key not in skipped
    }
    cells = sorted(lines, key=lines.__getitem__)
    telling = numerals.telling(cells)
    cure = "save it with one decimal mark, and no mark between thousands"
    if len(telling) > 1:
        both = " and ".join(f"`{it}` on line {lines[it]}" for it in telling.values())
        raise UsageError(f"{file} has both decimal points and decimal commas, in {both}; {cure}")
    mark = next(iter(telling), POINT)
    for cell in filter(numerals.is_ambiguous, cells):
        is_as_written = delimiter == "," and POINT in cell
        # Offpath ends no fraction in 0, and semicolons suggest a country that groups by points.
        is_suspect = (delimiter, mark) == (";", POINT) and POINT in cell and cell.endswith("0")
        if is_suspect or not (telling or is_as_written):
            readings = " or ".join(str(numerals.read(cell, it)) for it in (POINT, COMMA))
            raise UsageError(f"{file}:{lines[cell]}: `{cell}` may mean {readings}; {cure}")
    return mark


def read(
    file: Path,
    known: Sequence[str] = (),
    is_whole: bool = True,
    columns: Columns | None = None,
) -> list[Sample]:
    """It must have the `known` headings, in any case. `columns` says which should hold numbers.

    Unless the file `is_whole`, its last line may have been cut short, and is then left out.
    """
    try:
        text = decode(file.read_bytes(), "strict" if is_whole else "replace")
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "save it as UTF-8"
        raise UsageError(f"cannot read {file}: {cause}") from error
    delimiter, header, rows = _table(
        file, text if is_whole else text[: text.rfind("\n") + 1], known
    )
    if is_whole and not rows:
        raise UsageError(f"{file} has no samples; restore it, or run that experiment again")
    if is_whole and (absent := [it for it in known if it not in header]):
        raise UsageError(f"{file} has lost its column `{absent[0]}`")
    columns = columns or Columns([], [])
    mark = _decimal_mark(file, delimiter, rows, columns.axes)

    def value(line: int, name: str, cell: str) -> object:
        is_as_written = (delimiter, mark) == (",", POINT) and name in columns.axes
        is_text = is_as_written and _GROUPS.search(cell.strip())
        if not is_text and (number := numerals.read(cell, mark)) is not None:
            return number
        if name == REPEAT or (name in columns.measures and _SPOILT.match(cell)):
            raise UsageError(f"{file}:{line}: `{name}` should be a number, and is `{cell}`")
        return cell.removeprefix("'")

    return [{key: value(at, key, it) for key, it in row.items()} for at, row in rows.items()]
