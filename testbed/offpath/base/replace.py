"""Files that appear whole or not at all."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from offpath.base.errors import UsageError


@contextmanager
def replacing(path: Path, inputs: Sequence[Path]) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is not a regular file; name a file to write")
    if path.exists() and any(map(path.samefile, inputs)):
        raise UsageError(f"{path} is also an input, and would be lost; write elsewhere")
    final = Path(os.path.realpath(path))
    partial = final.with_name(f".offpath-{secrets.token_hex(4)}.partial")
    try:
        file = partial.open("xb")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(final)
    finally:
        partial.unlink(missing_ok=True)
