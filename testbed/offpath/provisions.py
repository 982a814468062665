"""Debian's programs for an installed wheel, which has no `./offpath` to fetch them beforehand."""

import os
import subprocess
from collections.abc import Iterable, Sequence

from offpath import installation
from offpath.errors import OffpathError, UsageError

#: The parts of `ci/setup` that need no checkout, and what each brings.
PARTS = {
    "tools": ["wrk", "nginx", "haproxy"],
    "containers": ["runc"],
    "dpdk": ["dpdk-testpmd"],
    "memcached": ["memcached"],
    "metrics": ["prometheus"],
    "netns": ["nft"],
    "sockperf": ["sockperf"],
    "programs": ["redis-server", "redis-benchmark"],
    "postgres": ["pgbench"],
    "clang": [],
    "synthesis": [],
}


def set_up(parts: Sequence[str]) -> None:
    script, environment = installation.root() / "ci/setup", dict(os.environ)
    if not script.is_file():
        raise OffpathError("this installation has brought its programs, and can set up no more")
    if installation.is_wheel():
        if others := [it for it in parts if it not in PARTS]:
            cure = f"use a checkout, or any of: {' '.join(PARTS)}"
            raise UsageError(f"an installed wheel cannot set up {others[0]!r}; {cure}")
        installation.workshop().mkdir(parents=True, exist_ok=True)
        environment["OFFPATH_SETUP_DIR"] = str(installation.workshop())
    if subprocess.run(["bash", script, *parts], env=environment, check=False).returncode:
        raise OffpathError(f"cannot set up {' and '.join(parts)}; the cause is above")


def fetch(programs: Iterable[str]) -> None:
    """Those that are missing and can be unpacked. Whoever needs any other says so."""
    if installation.is_wheel():
        missing = {it for it in programs if not installation.which(it)}
        if parts := [part for part, brings in PARTS.items() if missing.intersection(brings)]:
            set_up(parts)
