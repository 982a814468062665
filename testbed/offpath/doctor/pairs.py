"""Whether each two machines reach one another on the fabric, with packets as large as its MTU."""

import itertools
import json
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from offpath.base.errors import OffpathError
from offpath.base.inventory import Machine, host_and_port
from offpath.doctor.findings import Finding, trouble
from offpath.doctor.machines import Facts
from offpath.lab import load
from offpath.targets.inventory.session import Session
from offpath.targets.jobs import await_output

#: More than a packet of any MTU holds.
PAYLOAD = 16 << 10
TIME_LIMIT_S = 20
#: With more machines, each is tried only against the next.
MOST_FOR_ALL_PAIRS = 8
AT_ONCE = 3


def _echo(session: Session, server: Machine, client: Machine, port: int) -> float:
    """Returns the round trip in microseconds."""
    fabric = "tcp" if session.inventory.cluster["fabric"] == "tcp" else "verbs"
    address = host_and_port(server.ip("fabric") or "", port)
    options = [f"--fabric={fabric}", f"--address={address}", f"--buffer-size={PAYLOAD}"]
    options.append(f"--key-file={session.scratch}/pairs.key")
    workload = load.Workload(PAYLOAD, [(0.5, 1)]).as_json()
    with ExitStack() as cleanup:
        log = session.logs / f"pair-{port}.log"
        job = session[server].start([load.PROGRAM, "native-server", *options], log)
        cleanup.callback(job.stop)
        await_output("the echo server", [job], "(listening)")
        command = ["timeout", str(TIME_LIMIT_S), load.PROGRAM, "native-client", *options, workload]
        said: str = session[client].call("attempt", command)[1]
    if "report: " not in said:
        raise OffpathError(f"no echo came in {TIME_LIMIT_S} s\n{said}")
    report = load.Report(**json.loads(said.partition("report: ")[2].splitlines()[0]))
    return report.as_sample()["latency_us"]


def _try(
    session: Session, facts: Mapping[Machine, Facts], pair: Sequence[Machine], port: int
) -> Finding:
    name, mtus = " and ".join(it.name for it in pair), [facts[it]["mtu"] for it in pair]
    if mtus[0] != mtus[1]:
        cure = "give both the same `fabric.mtu`, and run `offpath deploy`"
        return Finding(name, "pair", "FAILED", f"their MTUs are {mtus[0]} and {mtus[1]}", cure)
    try:
        round_trip = _echo(session, pair[0], pair[1], port)
    except OffpathError as error:
        cure = f"check the cable, and that every switch passes frames of {mtus[0]} bytes and RoCE"
        return trouble(name, "pair", error, cure)
    detail = f"{PAYLOAD >> 10} KiB there and back in {round_trip:.0f} µs, with an MTU of {mtus[0]}"
    return Finding(name, "pair", "ok", detail)


def examine(session: Session, facts: Mapping[Machine, Facts]) -> list[Finding]:
    machines = [it for it in facts if it.serves and "fabric" in it.ports]
    is_small = len(machines) <= MOST_FOR_ALL_PAIRS
    pairs = list(itertools.combinations(machines, 2) if is_small else itertools.pairwise(machines))
    session.call_all("write", "pairs.key", secrets.token_hex(32))
    ports = session.reserve_ports(len(pairs))
    with ThreadPoolExecutor(AT_ONCE) as threads:
        return list(threads.map(lambda pair, port: _try(session, facts, pair, port), pairs, ports))
