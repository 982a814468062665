"""What is asked of a machine itself. Like `processes`, it is also sent to other machines."""

import http.client
import os
import platform
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from offpath.base.processes import TIME_LIMIT_S


def describe() -> dict[str, Any]:
    """This machine's hardware and kernel."""
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "architecture": platform.machine(),
        "kernel": platform.release(),
    }


def fetch(url: str, headers: Mapping[str, str], form: str | None) -> tuple[int, bytes]:
    host = urlsplit(url).netloc
    with closing(http.client.HTTPConnection(host, timeout=TIME_LIMIT_S)) as connection:
        path = url.removeprefix(f"http://{host}")
        connection.request("GET" if form is None else "POST", path, form, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def cpu_seconds(pids: Sequence[int]) -> float | None:
    """None if one of them has died."""
    # The id that clock_getcpuclockid(3) gives. /proc counts only in steps of 10 ms.
    with suppress(OSError):
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)
    return None


def cpu_use() -> dict[str, float]:
    """Counters in seconds, for telling what else has used this machine between two calls.

    `own` is this process and its descendants, and `others` is every other process that can be seen.
    Both include children that have ended. The kernel's threads work for either, and are in neither.
    """
    tick, kernel_thread = os.sysconf("SC_CLK_TCK"), 0x00200000
    parents, seconds = {}, {}
    for pid in (int(it.name) for it in Path("/proc").iterdir() if it.name.isdigit()):
        with suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if not int(fields[6]) & kernel_thread:
                parents[pid], seconds[pid] = int(fields[1]), sum(map(int, fields[11:15])) / tick

    def is_own(pid: int) -> bool:
        return pid == os.getpid() or (pid in parents and is_own(parents[pid]))

    own = sum(it for pid, it in seconds.items() if is_own(pid))
    whole, *rest = Path("/proc/stat").read_text().splitlines()
    user, nice, *_, steal = (int(it) / tick for it in whole.split()[1:9])
    return {
        "capacity": time.monotonic() * sum(line.startswith("cpu") for line in rest),
        "own": own,
        "others": sum(seconds.values()) - own,
        "user_mode": user + nice,
        "steal": steal,
    }
