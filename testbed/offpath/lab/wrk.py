"""Closed-loop HTTP load from wrk, with the CPU time that the service spent on it."""

import json
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files

from offpath.errors import OffpathError
from offpath.targets import Service, Target

#: wrk takes only whole seconds, but a SIGINT stops it at its next check. Those come this often.
STOP_CHECK_S = 0.1
LONGEST_RETRY_S = 3.0


def load(
    target: Target,
    service: Service,
    path: str,
    clients: int,
    seconds: float,
    headers: Mapping[str, str] = {},
    may_redirect: bool = True,
    prefix: Sequence[str] = (),
) -> dict[str, float]:
    """One sample. Socket errors and responses other than 2xx count as `errors`, never as `rps`.

    Looking for redirects costs wrk CPU time, so say if a path is known to have none.

    CPU is in percent of one core, over the length of the run. `prefix` goes before wrk's command.
    """
    script = target.write("wrk.lua", files(__package__).joinpath("wrk.lua").read_text())
    # wrk's own limit is the later one, so that the SIGINT never meets it on its way out.
    command = ["wrk", "-t1", f"-c{clients}", f"-d{math.ceil(seconds) + 1}", "-s", script]
    command += [f"--header={name}: {value}" for name, value in headers.items()]
    groups = [
        [pid for role, pids in service.pids.items() if role != "function" for pid in pids],
        list(service.pids.get("function", [])),
    ]
    before = [target.cpu_seconds(pids) for pids in groups]
    command += [service.url + path, "--", "inspect" if may_redirect else "trust"]
    output = target.run([*prefix, *command], max(seconds, STOP_CHECK_S) - STOP_CHECK_S / 3)
    plane, functions = (
        target.cpu_seconds(it) - then for it, then in zip(groups, before, strict=True)
    )

    result = json.loads(output.rpartition("\nresult: ")[2])
    served, elapsed = result["responses"] - result["bad_status"], result["microseconds"] / 1e6
    if result["responses"] == 0 and seconds < LONGEST_RETRY_S:
        # The sample was shorter than the first round trip.
        longer = 2 * max(seconds, STOP_CHECK_S)
        return load(target, service, path, clients, longer, headers, may_redirect, prefix)
    if served == 0:
        raise OffpathError(f"no request to {service.url}{path} succeeded; wrk said:\n{output}")
    return {
        "rps": served / elapsed,
        "latency_ms": result["mean"] / 1e3,
        "p50_ms": result["p50"] / 1e3,
        "p99_ms": result["p99"] / 1e3,
        "cpu_data_plane": 100 * plane / elapsed,
        "cpu_functions": 100 * functions / elapsed,
        "cpu_us_per_request": 1e6 * (plane + functions) / served,
        "seconds": elapsed,
        "errors": result["bad_status"] + result["broken"],
    }
