"""The programs that make an image."""

import subprocess
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError


def run(*words: object, stdin: bytes = b"", cwd: Path | None = None) -> bytes:
    command = [str(word) for word in words]
    if not installation.which(command[0]):
        raise OffpathError(f"{command[0]} is not installed; run `offpath setup images`")
    environment = {**installation.environment(), "LC_ALL": "C.UTF-8"}
    done = subprocess.run(command, input=stdin, cwd=cwd, env=environment, capture_output=True)
    if done.returncode != 0:
        said = (done.stderr or done.stdout).decode(errors="replace").strip().splitlines()[-20:]
        raise OffpathError("\n".join([f"{Path(command[0]).name} failed:", *said]))
    return done.stdout
