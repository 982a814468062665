"""Closed-loop echo load from `offpath-load`: through the engines, on a bare fabric or over TCP.

Every server, and every client that is a function, sleeps between samples. So all the series of an
experiment can be up at once, and take turns.
"""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from offpath.apps import Manifest
from offpath.base.errors import OffpathError
from offpath.targets import Place, Service, Target

PROGRAM = "offpath-load"
TENANT = "echo"
#: A quarter of a pool backs credits, shared by the other worker's requests and replies and by the
#: gateway. With this many buffers for each request in flight, none has to wait for a credit.
BUFFERS_PER_REQUEST = 12
#: Workloads and reports travel in the tenant's buffers too.
SMALLEST_BUFFER = 2048
_REPORT = r"report: (.*)\n"


@dataclass(frozen=True)
class Workload:
    #: Of each payload, in bytes.
    size: int
    #: How many seconds each step lasts, and how many requests it keeps in flight.
    steps: Sequence[tuple[float, int]]
    #: Seconds before the first step, at its load, that do not count.
    warm_up: float = 0

    @classmethod
    def steady(cls, size: int, in_flight: int, seconds: float) -> "Workload":
        return cls(size, [(seconds, in_flight)], warm_up=seconds / 4)

    @property
    def seconds(self) -> float:
        return self.warm_up + sum(seconds for seconds, _ in self.steps)

    def as_json(self, start: int | None = None) -> str:
        return json.dumps({**asdict(self), "start": start}, separators=(",", ":"))


@dataclass(frozen=True)
class Report:
    rps: float
    #: The mean, of every request that was open during a step, however late it ended.
    latency_us: float
    p50_us: float
    p99_us: float
    #: Replies in each step.
    counts: Sequence[int]
    errors: int
    first_error: str | None

    def as_sample(self) -> dict[str, float]:
        if self.rps == 0:
            cause = self.first_error or "the sample is shorter than a round trip"
            raise OffpathError(f"no echo came back: {cause}")
        columns = ["rps", "latency_us", "p50_us", "p99_us", "errors"]
        return {column: getattr(self, column) for column in columns}


@dataclass(frozen=True)
class Tenant:
    #: Its pools have room for this many requests of this many bytes.
    size: int
    in_flight: int
    weight: int = 1

    def settings(self) -> dict[str, int]:
        return {
            "weight": self.weight,
            "buffers": BUFFERS_PER_REQUEST * self.in_flight,
            "buffer_size": max(self.size, SMALLEST_BUFFER),
        }


def app(tenants: Mapping[str, Tenant], **network: str) -> Manifest:
    """For each tenant, a client on one worker and a server on the other."""
    functions = {}
    for tenant in tenants:
        client, server = [PROGRAM, "client", f"{tenant}-server"], [PROGRAM, "server"]
        functions[f"{tenant}-client"] = {"tenant": tenant, "node": "worker1", "command": client}
        functions[f"{tenant}-server"] = {"tenant": tenant, "node": "worker2", "command": server}
    return {
        "nodes": ["worker1", "worker2"],
        # They compete for the link alone, with no weights on their CPU time.
        "tenants_trust_each_other": True,
        "network": network,
        "tenants": {name: tenant.settings() for name, tenant in tenants.items()},
        "functions": functions,
        # A request for a report is answered only once the run has ended.
        "routes": [
            {"path": f"/{tenant}", "function": f"{tenant}-client", "deadline": "10m"}
            for tenant in tenants
        ],
    }


@dataclass(frozen=True)
class Clients:
    """Those of an `app` that is up."""

    target: Target
    service: Service

    def _ask(self, path: str, body: str | None = None) -> bytes:
        reply = self.target.fetch(f"{self.service.url}/{path}", form=body)
        if reply.status >= 300:
            cause = reply.body.decode(errors="replace").strip()
            raise OffpathError(f"the load client at /{path} answered {reply.status}: {cause}")
        return reply.body

    def start(self, workloads: Mapping[str, Workload]) -> float:
        """Has these tenants start at one instant. Returns about when, by `time.monotonic`."""
        began = time.monotonic()
        now = [int(self._ask(f"{tenant}?clock")) for tenant in workloads][-1]
        # Handing the workloads out takes about as long as that did.
        notice = 3 * (time.monotonic() - began)
        start = time.monotonic() + notice
        for tenant, workload in workloads.items():
            self._ask(tenant, workload.as_json(start=now + round(notice * 1e9)))
        return start

    def report(self, tenant: str) -> Report:
        """Waits for the tenant's run to end."""
        return Report(**json.loads(self._ask(tenant)))

    def run_together(self, workloads: Mapping[str, Workload]) -> dict[str, Report]:
        end = self.start(workloads) + max(workload.seconds for workload in workloads.values())
        # A run may be longer than a target waits for an answer.
        time.sleep(max(0, end - time.monotonic()))
        return {tenant: self.report(tenant) for tenant in workloads}

    def run(self, workload: Workload) -> Report:
        """For an app whose one tenant is `TENANT`."""
        return self.run_together({TENANT: workload})[TENANT]


@dataclass(frozen=True)
class Command:
    """A client that is started afresh for each workload, against a server that stays."""

    target: Target
    name: str
    arguments: Sequence[str]
    place: Place | None = None

    def run(self, workload: Workload) -> Report:
        self.target.start(
            self.name, [PROGRAM, *self.arguments, workload.as_json()], place=self.place
        )
        time.sleep(workload.seconds)
        report = self.target.await_output(self.name, _REPORT)
        self.target.stop(self.name)
        return Report(**json.loads(report))


Echo = Clients | Command


def through_engines(
    target: Target, name: str, tenants: Mapping[str, Tenant], **network: str
) -> Clients:
    """With these settings of the manifest's `[network]`."""
    # A BlueField's engine has no one-sided writes, so what compares transfers runs on the hosts.
    is_beyond_doca = target.fabric == "doca" and "transfer" in network
    deploy = target.deploy_on_hosts if is_beyond_doca else target.deploy
    return Clients(target, deploy(name, app(tenants, **network)))


def native(target: Target, name: str, size: int, side: Literal["host", "dpu"]) -> Command:
    """Straight on the target's fabric, between that side of two workers."""
    server, client = Place(1, side), Place(0, side)
    options = [
        f"--fabric={'verbs' if target.fabric == 'doca' else target.fabric}",
        f"--address={target.reserve_address(server)}",
        f"--key-file={target.write(f'{name}.key', secrets.token_hex(32))}",
        f"--buffer-size={size}",
    ]
    target.start(f"{name}-server", [PROGRAM, "native-server", *options], place=server)
    target.await_output(f"{name}-server", "(listening)")
    return Command(target, f"{name}-client", ["native-client", *options], client)


def over_tcp(target: Target, name: str) -> Command:
    """One epoll thread on each side, and a connection for each request in flight."""
    address = target.reserve_address()
    target.start(f"{name}-server", [PROGRAM, "tcp-server", address], listens_on=address)
    return Command(target, f"{name}-client", ["tcp-client", address])
