"""Closed-loop HTTP load from wrk, with the CPU time that the service spent on it."""

import bisect
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from offpath.base.errors import OffpathError
from offpath.targets import Service, Target

#: wrk takes only whole seconds, but a SIGINT stops it at its next check. Those come this often.
STOP_CHECK_S = 0.1
LONGEST_RETRY_S = 3.0
#: wrk records no latency beyond its timeout, and reserves 8 MB for each second of that.
LONGEST_TIMEOUT_S = 60


def pinned(cpus: Sequence[int]) -> list[str]:
    """A prefix that keeps a command to those cores, if there are any."""
    return ["taskset", "--cpu-list", ",".join(map(str, cpus))] * bool(cpus)


def _percentile(histogram: Sequence[Sequence[float]], percent: int) -> float:
    times, counts = zip(*sorted(map(tuple, histogram)), strict=True)
    totals = list(itertools.accumulate(counts))
    return float(times[bisect.bisect_left(totals, totals[-1] * percent / 100)])


def _latencies(result: Mapping[str, Any], clients: int, timeout_s: int) -> dict[str, float]:
    """wrk forgets the request that each client has open when it stops, however old that is.

    But a client always has one open, or is about to send it. So the clients' time that the answered
    requests do not account for was spent on those, and gives the least that they took.
    """
    answered = [*result["histogram"], [timeout_s * 1e6, result["beyond_timeout"]]]
    responses, elapsed = result["responses"], result["microseconds"]
    if sum(count for _, count in answered) != responses:
        raise OffpathError("wrk's latencies do not add up to its responses; use wrk 4.1 or 4.2")
    accounted = sum(time * count for time, count in answered)
    # Between a response and its next request a client waits, but only while wrk is busy.
    open_for = elapsed - accounted / clients - result["busy_us"]
    with_open = [*answered, [open_for, clients]]
    return {
        "latency_ms": max(accounted / responses, clients * elapsed / (responses + clients)) / 1e3,
        **{
            f"p{it}_ms": max(_percentile(answered, it), _percentile(with_open, it)) / 1e3
            for it in (50, 99)
        },
    }


def load(
    target: Target,
    service: Service,
    path: str,
    clients: int,
    seconds: float,
    headers: Mapping[str, str] = {},
    may_redirect: bool = True,
    prefix: Sequence[str] = (),
    cpus: Sequence[int] = (),
) -> dict[str, float]:
    """One sample. Socket errors and responses other than 2xx count as `errors`, never as `rps`.

    The latencies are of every request, and one that is open at the end counts with its age.

    Looking for redirects costs wrk CPU time, so say if a path is known to have none.

    CPU is in percent of one core, over the length of the run. `prefix` goes before wrk's command,
    and `cpus` are the cores that wrk may use.
    """
    prefix = [*pinned(cpus), *prefix]
    script = target.write("wrk.lua", files(__package__).joinpath("wrk.lua").read_text())
    # wrk's own limit is the later one, so that the SIGINT never meets it on its way out.
    limit = math.ceil(seconds) + 1
    timeout = min(limit + 1, LONGEST_TIMEOUT_S)
    command = ["wrk", "-t1", f"-c{clients}", f"-d{limit}", f"--timeout={timeout}", "-s", script]
    command += [f"--header={name}: {value}" for name, value in headers.items()]
    groups = [
        [pid for role, pids in service.pids.items() if role != "function" for pid in pids],
        list(service.pids.get("function", [])),
    ]
    before = [target.cpu_seconds(pids) for pids in groups]
    command += [service.url + path, "--", "inspect" if may_redirect else "trust", str(clients)]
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
        **_latencies(result, clients, timeout),
        "cpu_data_plane": 100 * plane / elapsed,
        "cpu_functions": 100 * functions / elapsed,
        "cpu_us_per_request": 1e6 * (plane + functions) / served,
        "seconds": elapsed,
        "errors": result["bad_status"] + result["broken"],
    }
