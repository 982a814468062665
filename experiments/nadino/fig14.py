"""Figure 14: each cluster ingress's CPU use and throughput over time, as clients join and leave."""

import re
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean

from offpath.lab import Experiment, Lab, Table, afresh, fstack_port
from offpath.lab.crowd import Crowd
from offpath.results import Figure, claims, estimates, plots
from offpath.results.claims import Claim, Finding
from offpath.results.plots import Panel
from offpath.results.samples import Sample, Samples
from offpath.targets import Service, Target

from . import LINK, PAPER, ingress, sk_msg
from .ingress import SERIES

TIME = ("second", "Time (s)")
RATE = ("rps", "Requests a second")
CPU = ("cpu", "Ingress CPU (% of a core)")
WORKERS = ("workers", "Workers")
USEFUL = ("useful", "Mean useful CPU of the gateway's workers (%)")
ADD_ABOVE = 60

METHOD = """\
A client is a wrk of its own, which keeps its connections busy with echoes of 64 bytes. One \
joins at each step. Unlike the paper's they then leave again, the last first, so that retiring \
shows too. The set-ups are those of Figure 13, and CPU is that of the ingress's processes \
alone.

The gateway starts with one worker, and its master adds and retires them at 60% and 30% of \
useful CPU time. K-Ingress-style has the most that the gateway may have, all the time, and \
those that are idle cost nothing. So both may use the same cores. The two series \
on F-Stack have one polling worker each; the paper also scales its F-Ingress, which is not \
rebuilt here.

On one machine the clients take their CPU time from the ingress's cores, so with few cores the \
load stops rising after the first clients, and a further worker has no core to add."""


def _clocks(target: Target, service: Service) -> tuple[dict[str, float], dict[str, float]]:
    """The CPU time of each of the ingress's processes, and where it is known the useful time."""
    if "proxy" in service.pids or not service.metrics:
        pids = service.pids.get("proxy") or service.pids["gateway"]
        return {str(pid): target.cpu_seconds([pid]) for pid in pids}, {}
    page = target.fetch(service.metrics).body.decode()
    cpu, useful = (
        {labels: float(value) for labels, value in re.findall(rf"(?m)^offpath_{it} (\S+)$", page)}
        for it in (
            r'process_cpu_seconds_total\{(.*role="gateway".*)\}',
            r"gateway_useful_seconds_total\{(.*)\}",
        )
    )
    return cpu, useful


def _spent(before: dict[str, float], after: dict[str, float]) -> float:
    """A worker that has come in between started from zero."""
    return sum(
        now - then if now >= (then := before.get(it, 0)) else now for it, now in after.items()
    )


def _play(lab: Lab, service: Service) -> Iterator[Sample]:
    clients, step, interval = (lab.parameters[it] for it in ("clients", "step", "interval"))
    in_a_step = max(1, round(step / interval))
    crowd, rows = Crowd(lab.target, service.url + ingress.PATH, interval), []
    (cpu, useful), then = _clocks(lab.target, service), time.monotonic()
    # After the last client, there is time for every worker to be retired.
    for index in range((2 * clients + 2) * in_a_step):
        steps, within = divmod(index, in_a_step)
        if steps < clients and not within:
            crowd.join(lab.parameters["connections"], 2 * (clients - steps) * in_a_step * interval)
        crowd.await_end_of(index)
        (new_cpu, new_useful), now = _clocks(lab.target, service), time.monotonic()
        row = {
            "second": round((index + 1) * interval, 3),
            "clients": max(0, min(steps + 1, 2 * clients - steps)),
            "workers": len(new_cpu),
            "cpu": 100 * _spent(cpu, new_cpu) / (now - then),
        }
        each = 100 * _spent(useful, new_useful) / (now - then) / len(new_cpu)
        rows.append({**row, "useful": each if new_useful else ""})
        cpu, useful, then = new_cpu, new_useful, now
    requests, errors = crowd.disperse()
    for index, row in enumerate(rows):
        # wrk does not say when a request failed.
        yield row | {"rps": requests[index] / interval, "errors": 0 if index else errors}


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    period = f"{round(1000 * lab.parameters['period'])}ms"
    with fstack_port.rig(lab.target) as rig:
        services = ingress.deploy(lab, rig, {"max": lab.parameters["workers"], "period": period})
        rig.warm_up(services, partial(ingress.check, lab))
        for point in lab.sweep(series=services):
            for row in _play(lab, rig.turn(services[point["series"]])):
                yield {**point, **row, "fidelity": lab.target.fidelity}


def _at_the_peak(samples: Samples, column: str) -> Samples:
    peak = samples.where(clients=max(samples.distinct("clients")))
    return peak.combined(column, fmean, keeping=["series"])


def _follows_the_load(ours: Samples) -> Claim:
    text, paper = "The gateway's workers follow the load", "they match it"
    most = ours.by_repeat("workers", max)
    alone = max(row["useful"] or 0 for row in ours.where(workers=1))
    if max(most) == 1 and alone <= ADD_ABOVE:
        reason = f"The clients never took one worker above {alone:.0f}%; give them more cores."
        return claims.not_measured(text, paper, reason)
    last = ours.where(second=max(ours.distinct("second"))).by_repeat("workers")
    swing = estimates.mean([peak - end for peak, end in zip(most, last, strict=True)])
    note = "How many workers were added under load, and retired again once it had gone."
    return claims.within(text, paper, swing, at_least=1, note=note)


def judge(samples: Samples) -> Iterator[Finding]:
    yield _follows_the_load(samples.where(series="gateway"))
    name = SERIES["k-ingress"]
    note = "With the most clients. The paper's gateway has F-Stack on a NIC, and RDMA behind it."
    rate, cpu = (
        _at_the_peak(samples, it).ratio(it, "gateway", "k-ingress") for it in ("rps", "cpu")
    )
    for claim in [
        claims.ratio(f"With scaling, the gateway serves more requests than {name}", 5, rate, note),
        claims.within(
            f"Meanwhile it uses less CPU than {name}",
            "much less",
            cpu,
            at_most=0.5,
            unit="×",
            note=f"{note} Where the clients share its cores, it takes all that they leave.",
        ),
    ]:
        yield claims.unless_emulated(samples, "real CPUs", claim)


def plot(samples: Samples) -> Figure:
    titles = {"CPU": CPU, "Throughput": RATE, "Scaling": WORKERS}
    panels = [Panel(title, samples, TIME, y, "time") for title, y in titles.items()]
    return plots.panel_grid([panels], SERIES)


def tabulate(samples: Samples) -> Table:
    rows = []
    for name, label in sk_msg.measured(samples, SERIES).items():
        own = samples.where(series=name)
        peak = [_at_the_peak(own, it).mean(it).describe() for it, _ in (RATE, CPU, WORKERS)]
        rows.append([label, *peak, str(sum(row["errors"] for row in own))])
    header = ["Ingress", RATE[1], CPU[1], WORKERS[1], "Failed requests, at any time"]
    return Table("With the most clients", header, rows)


EXPERIMENT = Experiment(
    id="nadino/fig14",
    title="Horizontal scaling of the ingress",
    source=f"{PAPER}, §3.6 and §4.1.3.",
    link=LINK,
    caption="Each ingress over time, as clients join one by one and then leave again.",
    revision=2,
    method=METHOD,
    needs=ingress.NEEDS,
    parameters={
        "clients": 5,
        "connections": 32,
        "workers": 4,
        "step": 2.0,
        "interval": 0.5,
        "period": 0.5,
        "repeats": 5,
    },
    quick={"clients": 2, "step": 0.5, "interval": 0.25, "period": 0.2, "repeats": 5},
    axes=dict([TIME]),
    measures=dict([RATE, CPU, WORKERS, USEFUL]),
    measure=measure,
    judge=judge,
    plot=plot,
    tabulate=tabulate,
)
