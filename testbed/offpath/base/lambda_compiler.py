"""Compiles lambdas, with `offpath-lambda-build`."""

import json
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.base.errors import OffpathError, UsageError

PROGRAM = "offpath-lambda-build"
RUNTIME = "offpath-lambda"


def arguments(sources: Iterable[Path], out: Path | str, defines: Iterable[str] = ()) -> list[str]:
    """With these, the compiler prints its report as JSON."""
    macros = [f"--define={it}" for it in defines]
    return ["--json", f"--output={out}", *macros, "--", *map(str, sources)]


def build(sources: Iterable[Path], out: Path, defines: Iterable[str] = ()) -> dict[str, Any]:
    """Writes one program of all the lambdas. Returns its `lambdas`, `globals` and `steps`."""
    done = subprocess.run(
        [installation.program(PROGRAM), *arguments(sources, out, defines)],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=installation.environment(),
        check=False,
    )
    if done.returncode != 0:
        said = done.stderr.strip().removeprefix("offpath: ")
        kind = UsageError if done.returncode == UsageError.exit_code else OffpathError
        raise kind(said or f"{PROGRAM} ended with status {done.returncode}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report
