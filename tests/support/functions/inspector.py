"""Reports what a function may do on its machine."""

import json
import os
import re
from pathlib import Path

from offpath.function import Function, Response


def can_open(path, mode):
    try:
        Path(path).open(mode).close()
    except OSError:
        return False
    return True


def inspect(_):
    status = dict(re.findall(r"(\w+):\s*(.*)", Path("/proc/self/status").read_text()))
    keys = ["/etc/offpath/secrets/cluster-key", "/run/credentials/offpath.service/cluster-key"]
    places = ["/var/lib/offpath/app", "/var/lib/offpath-data", "/tmp"]
    report = {
        "is_root": os.getuid() == 0,
        "capabilities": int(status["CapPrm"], 16),
        "has_seccomp": status["Seccomp"] == "2",
        "reads": [key for key in keys if can_open(key, "r")],
        "writes": [place for place in places if can_open(f"{place}/mark", "w")],
    }
    return Response(json.dumps(report))


Function().serve(inspect)
