"""Tenants that come and go on one link: the set-up that Figures 15 and 17 share.

Times are those of the paper's timeline, which a run plays faster.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from offpath.base.errors import OffpathError
from offpath.lab import Lab, load
from offpath.results.samples import Sample, Samples

STEP_S = 5
#: What follows a join or a departure is not judged for this long: queues are still filling.
SETTLE_S = 15
TIME = ("second", "Time on the paper's timeline (s)")
SHARE = ("percent", "Share of the link (%)")

METHOD = f"""\
Each tenant has an echo client on one worker and a server on the other, and counts its replies in \
each {STEP_S} s of the paper's timeline. The timeline is compressed into the parameter `seconds`; \
rates are by the real second. Each repeat is a new deployment. The \
first {SETTLE_S} s after a tenant joins or leaves are drawn but \
not judged. When a tenant leaves, its queued requests expire.

The paper sets its engine to sustain 110,000 requests a second on one DPU core. Nothing is capped \
here: the link is the bottleneck, and each tenant keeps enough requests in flight to have a queue \
at it. The paper states neither that number nor the payload; ours are the parameters `in_flight` \
and `size`. On the local target the engines run on the host over the soft fabric; on vm they run \
in arm64 guests over Soft-RoCE, where shares hold but rates are the emulator's."""


@dataclass(frozen=True)
class Tenant:
    weight: int
    joins: int
    leaves: int
    #: Its requests in flight, in multiples of `in_flight`, step by step and over again.
    pattern: Sequence[int] = (1,)

    def demand(self, second: int) -> int:
        step = (second - self.joins) // STEP_S
        return self.pattern[step % len(self.pattern)] if self.joins <= second < self.leaves else 0


def deploy(lab: Lab, scheduler: str, tenants: Mapping[str, Tenant]) -> load.Clients:
    size, unit = lab.parameters["size"], lab.parameters["in_flight"]
    rooms = {
        name: load.Tenant(size, unit * max(it.pattern), it.weight) for name, it in tenants.items()
    }
    clients = load.through_engines(lab.target, scheduler, rooms, scheduler=scheduler)
    # The first use of each page of a pool is a fault.
    step = lab.parameters["seconds"] / 20
    clients.run_together(
        {name: load.Workload(size, [(step, it.in_flight)]) for name, it in rooms.items()}
    )
    return clients


def play(lab: Lab, clients: load.Clients, tenants: Mapping[str, Tenant]) -> Iterator[Sample]:
    """The timeline, once. Each tenant is a series."""
    size, unit = lab.parameters["size"], lab.parameters["in_flight"]
    starts = range(0, max(tenant.leaves for tenant in tenants.values()), STEP_S)
    step = round(lab.parameters["seconds"] / len(starts), 6)
    orders = {
        name: load.Workload(size, [(step, unit * tenant.demand(at)) for at in starts], warm_up=step)
        for name, tenant in tenants.items()
    }
    reports = clients.run_together(orders)
    totals = [sum(counts) for counts in zip(*(it.counts for it in reports.values()), strict=True)]
    if not any(totals):
        causes = {report.first_error for report in reports.values()} - {None}
        raise OffpathError(f"no tenant got a reply: {next(iter(causes), 'the link stands still')}")
    for name, report in reports.items():
        for at, count, total in zip(starts, report.counts, totals, strict=True):
            yield {
                "series": name,
                "second": at + STEP_S / 2,
                "in_flight": unit * tenants[name].demand(at),
                "rps": count / step,
                "percent": 100 * count / max(total, 1),
                # They are known only for the whole run.
                "errors": report.errors if at == starts[-1] else 0,
            }


def between(samples: Samples, start: int, end: int, settle: int = SETTLE_S) -> Samples:
    """The settled part of a period in which nobody joins or leaves."""
    return Samples(row for row in samples if start + settle <= row["second"] < end)
