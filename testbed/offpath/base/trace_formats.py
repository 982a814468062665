"""Traces for other tools."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from offpath.base.traces import Call, Trace

Json = dict[str, Any]
_INTERNAL, _SERVER, _CLIENT, _ERROR = 1, 2, 3, 2


def perfetto(traces: Sequence[Trace]) -> Json:
    """In the Trace Event Format. Each request is a process, and each of its calls a thread."""
    events: list[Json] = []
    for pid, trace in enumerate(traces, 1):
        began = trace.unix_ns - traces[0].unix_ns
        events.append(
            {
                "ph": "M",
                "name": "process_name",
                "pid": pid,
                "args": {"name": f"{trace.root.name} {trace.id}"},
            }
        )
        for tid, call in enumerate(trace.root.walk(), 1):
            where = {"pid": pid, "tid": tid}
            events.append({"ph": "M", "name": "thread_name", **where, "args": {"name": call.name}})
            for hop in call.hops:
                times = {"ts": (began + hop.start) / 1e3, "dur": (hop.end - hop.start) / 1e3}
                events.append(
                    {
                        "ph": "X",
                        "name": hop.kind,
                        **where,
                        **times,
                        "args": {"machine": hop.machine},
                    }
                )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _attribute(key: str, value: str | int) -> Json:
    return {
        "key": key,
        "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)},
    }


def _spans(trace: Trace, call: Call, parent: str) -> Iterator[Json]:
    def span(name: str, kind: int, start: int, end: int, parent: str) -> Json:
        own = hashlib.sha256(repr((trace.unix_ns, call.number, name, kind, start, end)).encode())
        return {
            "traceId": trace.id,
            "spanId": own.hexdigest()[:16],
            "parentSpanId": parent,
            "name": name,
            "kind": kind,
            "startTimeUnixNano": str(trace.unix_ns + start),
            "endTimeUnixNano": str(trace.unix_ns + end),
        }

    whole = span(
        call.name, _SERVER if call is trace.root else _CLIENT, call.start, call.end, parent
    )
    if call is trace.root:
        whole["attributes"] = [
            _attribute("http.route", call.name),
            _attribute("http.response.status_code", trace.status),
        ]
        whole["status"] = {"code": _ERROR * (trace.status >= 500)}
    yield whole
    for hop in call.hops if call is not trace.root else []:
        attributes = {"attributes": [_attribute("host.name", hop.machine)]}
        yield span(hop.kind, _INTERNAL, hop.start, hop.end, whole["spanId"]) | attributes
    for child in call.calls:
        yield from _spans(trace, child, whole["spanId"])


def otlp(traces: Sequence[Trace]) -> Json:
    """An ExportTraceServiceRequest, in OTLP's JSON."""
    spans = [it for trace in traces for it in _spans(trace, trace.root, trace.parent)]
    resource = {"attributes": [_attribute("service.name", "offpath")]}
    return {
        "resourceSpans": [
            {"resource": resource, "scopeSpans": [{"scope": {"name": "offpath"}, "spans": spans}]}
        ]
    }
