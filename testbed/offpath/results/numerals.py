"""Numbers as spreadsheets write them, where `44.700` is one number or another by the country."""

import re
from collections.abc import Iterable

POINT, COMMA = ".", ","


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other}'\u2019\s]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?")


_PATTERNS = {POINT: _pattern(POINT, COMMA), COMMA: _pattern(COMMA, POINT)}
_WORDS = {"nan", "inf", "-inf"}


def read(text: str, mark: str) -> int | float | None:
    """With this decimal mark, and perhaps with its digits in groups. None if it is no number."""
    text = text.strip()
    if text in _WORDS:
        return float(text)
    if not _PATTERNS[mark].fullmatch(text):
        return None
    plain = re.sub(rf"[^\d+\-eE{mark}]", "", text).replace(mark, POINT)
    return int(plain) if plain.lstrip("+-").isdigit() else float(plain)


def marks(text: str) -> list[str]:
    """The decimal marks with which it is a number."""
    return [mark for mark in _PATTERNS if read(text, mark) is not None]


def is_ambiguous(text: str) -> bool:
    return len(marks(text)) == 2 and (POINT in text or COMMA in text)


def telling(texts: Iterable[str]) -> dict[str, str]:
    """For each decimal mark that some of them can only be read with, the first of those."""
    found: dict[str, str] = {}
    for text in texts:
        if len(possible := marks(text)) == 1:
            found.setdefault(possible[0], text)
    return found
