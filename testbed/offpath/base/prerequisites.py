"""Sets up what a command needs, by the table in ci/prerequisites.toml.

Under `./offpath` that is all that is missing or stale. An installed wheel has its own programs and
fetches others' that are missing. Nix has brought everything.
"""

import os
import subprocess
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from offpath import installation
from offpath.base.errors import OffpathError, UsageError

#: Set by `./offpath`, for this process alone.
_MAY_BUILD = bool(os.environ.pop("OFFPATH_SET_UP", ""))


@cache
def table() -> dict[str, dict[str, Any]]:
    return tomllib.loads((installation.root() / "ci/prerequisites.toml").read_text())


def parts_with(programs: Iterable[str]) -> list[str]:
    wanted = set(programs)
    return [name for name, part in table().items() if wanted.intersection(part.get("programs", []))]


def set_up(parts: Sequence[str]) -> None:
    script, environment = installation.root() / "ci/setup", dict(os.environ)
    if not script.is_file():
        cure = "the flake's `offpath` for x86-64 has all that the experiments need"
        raise OffpathError(
            f"this installation has brought its programs, and can get no more; {cure}"
        )
    if installation.is_wheel():
        outside = [name for name, part in table().items() if part.get("outside")]
        if others := [it for it in parts if it not in outside]:
            cure = f"use a checkout, or any of: {' '.join(outside)}"
            raise UsageError(f"an installed wheel cannot set up {others[0]!r}; {cure}")
        installation.build_root().mkdir(parents=True, exist_ok=True)
        environment["OFFPATH_SETUP_DIR"] = str(installation.build_root())
    if subprocess.run(["bash", script, *parts], env=environment, check=False).returncode:
        raise OffpathError(f"cannot set up {' and '.join(parts)}; the cause is above")


def _can_fetch(name: str) -> bool:
    part = table().get(name, {})
    return part.get("outside", False) and not all(map(installation.which, part["programs"]))


def provide(*parts: str) -> None:
    """As far as this installation can. Whoever then misses a program says so."""
    if _MAY_BUILD and parts:
        set_up(list(dict.fromkeys(parts)))
    elif installation.is_wheel():
        for part in filter(_can_fetch, parts):
            # One may take root, which a wheel's user need not have.
            with suppress(OffpathError):
                set_up([part])
