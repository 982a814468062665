"""Traces, put together from the points that their calls have passed on each machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

#: As `stack/base/control/src/trace.rs` has them.
STEPS = [
    *["read", "sent", "routed", "left", "arrived", "delivered", "began"],
    *["replied", "returned", "handed", "answered", "done"],
]
HOPS = {
    "gateway": "Gateway",
    "channel": "Channel",
    "link queue": "Waiting for the link",
    "fabric": "Fabric",
    "engine": "Engine",
    "queue": "Waiting for the function",
    "function": "Function",
}
_BEFORE = {"routed": "channel", "left": "link queue", "delivered": "engine", "began": "queue"}


@dataclass(frozen=True)
class Hop:
    kind: str
    #: The function that is being called, or the route at the gateway.
    name: str
    machine: str
    #: In nanoseconds since the gateway had the request.
    start: int
    end: int
    #: How many calls deep it is.
    depth: int


@dataclass
class Call:
    number: int
    name: str
    hops: list[Hop] = field(default_factory=list)
    calls: list["Call"] = field(default_factory=list)
    #: The machine on which its handler ran, and from when until when on that machine's own clock.
    handled: tuple[str, int, int] | None = None

    @property
    def start(self) -> int:
        return self.hops[0].start

    @property
    def end(self) -> int:
        return self.hops[-1].end

    def walk(self) -> Iterator["Call"]:
        yield self
        for call in self.calls:
            yield from call.walk()

    def path(self) -> list[Hop]:
        """The hops that it has waited for, end to end. Of calls side by side, that is the last."""
        path = []
        for hop in self.hops:
            if hop.kind not in {"function", "gateway"}:
                path.append(hop)
                continue
            later: list[Hop] = []
            until = hop.end
            for call in sorted(self.calls, key=lambda it: -it.end):
                if hop.start <= call.start and call.end <= until:
                    later = [*call.path(), replace(hop, start=call.end, end=until), *later]
                    until = call.start
            path += [replace(hop, end=until), *later]
        return path


@dataclass(frozen=True)
class Trace:
    #: 32 hexadecimal digits, and the 16 of the caller's span if the request had a `traceparent`.
    id: str
    parent: str
    status: int
    unix_ns: int
    root: Call

    def time_by_kind(self) -> dict[str, int]:
        """Along its path, in nanoseconds."""
        path = self.root.path()
        return {kind: sum(it.end - it.start for it in path if it.kind == kind) for kind in HOPS}


@dataclass(frozen=True)
class _Point:
    step: str
    machine: str
    time: int
    facts: Mapping[str, Any]


def _kind(before: str, after: str, has_crossed: bool) -> str:
    if after in _BEFORE:
        return _BEFORE[after]
    if after == "arrived" or before == "returned":
        return "fabric" if has_crossed else "engine"
    # A lambda records nothing, and neither does a function that has died.
    return (
        "gateway"
        if after == "done"
        else "channel"
        if before in {"replied", "handed"}
        else "function"
    )


def _offsets(points: list[_Point], known: Mapping[str, int]) -> dict[str, int]:
    """Machines share no clock, so the way to each is taken to last as long as the way back."""
    offsets = {points[0].machine: known[points[0].machine]}
    for first, point in enumerate(points):
        if point.machine not in offsets:
            last = max(at for at, it in enumerate(points) if it.machine == point.machine)
            there = points[first - 1].time + offsets[points[first - 1].machine] - point.time
            after = [
                it.time + offsets[it.machine] - points[last].time
                for it in points[last:]
                if it.machine in offsets
            ]
            offsets[point.machine] = (there + after[0]) // 2 if after else there
    return offsets


def _call(
    number: int,
    name: str,
    depth: int,
    calls: dict[int, list[_Point]],
    names: list[str],
    known: Mapping[str, int],
) -> Call:
    points, call = (
        sorted(calls.pop(number), key=lambda it: STEPS.index(it.step)),
        Call(number, name),
    )
    offsets, steps = _offsets(points, known), {it.step: it for it in points}
    time = points[0].time + offsets[points[0].machine]
    for before, after in itertools.pairwise(points):
        # A message is answered before its handler begins.
        start, time = time, max(time, after.time + offsets[after.machine])
        call.hops.append(
            Hop(
                _kind(before.step, after.step, "left" in steps),
                name,
                after.machine,
                start,
                time,
                depth,
            )
        )
    if began := steps.get("began"):
        call.handled = began.machine, began.time, steps.get("replied", points[-1]).time
    for child, own in list(calls.items()):
        sent = next((it for it in own if it.step == "sent"), None)
        if (
            sent
            and child in calls
            and sent.facts["parent"] == number
            and len(own) > 1
            and sent.machine in offsets
        ):
            callee = names[sent.facts["callee"]] if sent.facts["callee"] < len(names) else "?"
            call.calls.append(_call(child, callee, depth + 1, calls, names, offsets))
    call.calls.sort(key=lambda it: it.start)
    return call


def assemble(by_machine: Mapping[str, Any]) -> list[Trace]:
    """From what `offpathd traces` gives on each. The oldest comes first."""
    traces: dict[int, dict[int, list[_Point]]] = defaultdict(lambda: defaultdict(list))
    names: list[str] = []
    for machine, said in by_machine.items():
        names = said["functions"]
        for it in said["points"]:
            [(step, facts)] = (
                [(it["step"], {})] if isinstance(it["step"], str) else it["step"].items()
            )
            traces[it["trace"]][it["call"]].append(_Point(step, machine, it["time"], facts))
    found = []
    for number, calls in traces.items():
        ends = {it.step: it for it in calls[0]}
        if ends.keys() != {"read", "done"}:
            continue
        read = ends["read"]
        root = _call(0, read.facts["route"], 0, calls, names, {read.machine: -read.time})
        ids = read.facts["traceparent"].split("-")[1:3] or [
            f"{number:08x}{read.facts['unix_ns']:024x}",
            "",
        ]
        found.append(
            Trace(ids[0], ids[1], ends["done"].facts["status"], read.facts["unix_ns"], root)
        )
    return sorted(found, key=lambda it: it.unix_ns)
