"""What a run records of the code and the machine that made it."""

import hashlib
import os
import subprocess
from datetime import UTC, datetime
from typing import Any

from offpath import __version__, installation
from offpath.targets import Target

LOCK_FILES = ["Cargo.lock", "flake.lock", "ci/constraints.txt"]


def _revision() -> str | None:
    """The commit, with `-dirty` if the checkout has changed since."""
    if not (installation.root() / ".git").exists() or not installation.which("git"):
        return os.environ.get("OFFPATH_REVISION")
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    done = subprocess.run(command, cwd=installation.root(), capture_output=True, text=True)
    return done.stdout.strip() or None


def now(target: type[Target]) -> dict[str, Any]:
    locks = {name: installation.root() / name for name in LOCK_FILES}
    return {
        "offpath_version": __version__,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "git_revision": _revision(),
        "lock_hashes": {
            name: hashlib.sha256(file.read_bytes()).hexdigest()
            for name, file in locks.items()
            if file.exists()
        },
        "machine": target.machine(),
    }
