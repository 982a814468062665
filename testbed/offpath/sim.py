"""`offpath sim`, which `offpath-sim` carries out."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from offpath import installation
from offpath.errors import OffpathError

PROGRAM = "offpath-sim"


def become_simulator(scenario: Path | None, options: Mapping[str, object]) -> NoReturn:
    """Replaces this process. Options that are None or False are left out."""
    program = installation.which(PROGRAM)
    if not program:
        raise OffpathError(f"{PROGRAM} is not built; `./offpath sim` or `ci/setup sim` builds it")
    given = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options.items()
        if value is not None and value is not False
    ]
    arguments = [PROGRAM, "run", *given, *(["--", str(scenario)] if scenario else [])]
    os.execve(program, arguments, installation.environment())
