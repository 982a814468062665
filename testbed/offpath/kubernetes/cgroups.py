"""A cgroup in every hierarchy, within which a kubelet may do as it likes."""

import os
import time
from contextlib import suppress
from pathlib import Path

from offpath.base.processes import POLL_S, TIME_LIMIT_S


def _own() -> list[Path]:
    """This process's cgroups."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    found = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        kind, wanted = ("cgroup", controllers.split(",")) if controllers else ("cgroup2", [])
        tops = [it[1] for it in mounts if it[2] == kind and {*wanted} <= {*it[3].split(",")}]
        # In the unified hierarchy, only the top can have both processes and controlled children.
        found += [Path(top + (path if controllers else "")) for top in tops[:1]]
    return found


class Cgroups:
    def __init__(self, name: str) -> None:
        self._folders = [parent / name for parent in _own()]
        for folder in self._folders:
            folder.mkdir()
            for file in ("cpuset.cpus", "cpuset.mems"):
                if (folder / "tasks").exists() and (folder / file).exists():
                    (folder / file).write_text((folder.parent / file).read_text())
        join = 'while [ "$1" != -- ]; do echo $$ >"$1/cgroup.procs" || exit; shift; done; shift'
        #: Runs the command that follows it inside.
        self.enter = ["sh", "-c", f'{join}; exec "$@"', "sh", *map(str, self._folders), "--"]

    def remove(self) -> None:
        """Once their processes, which must be ending, have gone."""
        give_up = time.monotonic() + TIME_LIMIT_S
        while any(map(Path.exists, self._folders)) and time.monotonic() < give_up:
            for top in self._folders:
                for folder, _, _ in os.walk(top, topdown=False):
                    with suppress(OSError):
                        Path(folder).rmdir()
            time.sleep(POLL_S)
