"""The commands that look inside a running app."""

import json
import re
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from offpath import apps
from offpath.base import trace_formats, traces
from offpath.base.errors import OffpathError, UsageError
from offpath.cli import traced_request
from offpath.cli.conventions import AsJson, Deployed, print_json, print_table
from offpath.cli.serving import deployed

Ask = Callable[..., dict[str, Any]]

POLL_S = 0.2
#: For functions to pass their points on.
SETTLE_S = 0.1
#: A line gets its time as it is read from the function's pipe.
LINE_LAG_NS = 20_000_000
MOST_LISTED = 20


def _app(target: str) -> tuple[Ask, Callable[[], dict[str, Any]]]:
    service = deployed(target)
    return (service.by_machine, service.status) if service else (apps.by_machine, apps.status)


def _find(ask: Ask, id_: str) -> traces.Trace:
    found = [it for it in traces.assemble(ask("traces")) if it.id.startswith(id_.strip().lower())]
    if not found:
        raise UsageError(f"the app has no trace {id_}; `offpath trace` lists those that it has")
    return found[-1]


def logs(
    function: Annotated[str | None, typer.Argument(help="Only this one's lines.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    request: Annotated[
        str | None,
        typer.Option(metavar="TRACE", help="Only what was printed while it was handled."),
    ] = None,
    target: Deployed = "auto",
) -> None:
    """Print the running app's latest output."""
    ask, wanted = _app(target)[0], function and function.strip().lower()
    known = [name for it in ask("traces").values() for name in it["functions"]] if wanted else []
    if wanted and re.split("[.@]", wanted)[0] not in known:
        raise UsageError(
            f"the app has no function {function!r}; it has {', '.join(dict.fromkeys(known))}"
        )
    calls = list(_find(ask, request).root.walk()) if request else []
    spans = [(it.name, *it.handled) for it in calls if it.handled]
    unread: dict[str, int] = {}
    while True:
        parts = ask("logs", str(min(unread.values(), default=0)))
        for machine, lines in parts.items():
            for line in (it for it in lines if it["number"] >= unread.get(machine, 0)):
                replica = line["function"] or ""
                name = re.split("[.@]", replica)[0]
                is_within = any(
                    (name, machine) == it[:2] and it[2] <= line["time"] <= it[3] + LINE_LAG_NS
                    for it in spans
                )
                if wanted in {None, name, replica} and (is_within or not request):
                    print(f"[{machine}] " * (len(parts) > 1) + line["text"], flush=True)
            unread[machine] = max([unread.get(machine, 0), *(it["number"] + 1 for it in lines)])
        if not follow:
            return
        time.sleep(POLL_S)


def _ms(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e6:.3f}"


def _show(trace: traces.Trace, client_ns: int | None) -> None:
    path = trace.root.path()
    rows = [
        (
            _ms(it.start),
            _ms(it.end - it.start),
            "  " * max(it.depth - 1, 0) + it.kind,
            it.name,
            it.machine,
        )
        for it in path
    ]
    print(f"{trace.root.name}: status {trace.status}, trace {trace.id}")
    print_table(["at (ms)", "took (ms)", "hop", "of", "machine"], rows)
    waited = {(it.name, it.start) for it in path}
    if beside := [it for it in trace.root.walk() if (it.name, it.start) not in waited]:
        print("beside those:", ", ".join(f"{it.name} {_ms(it.end - it.start)} ms" for it in beside))
    print(
        f"in all {_ms(trace.root.end)} ms"
        + (f"; the client saw {_ms(client_ns)} ms" if client_ns else "")
    )


def trace(
    path: Annotated[
        str | None,
        typer.Argument(
            help="Where to send a request, or the id of a trace. Without it, the latest are listed."
        ),
    ] = None,
    data: Annotated[str | None, typer.Option("--data", "-d", help="The request's body.")] = None,
    method: Annotated[
        str | None, typer.Option("--method", "-X", help="GET, or POST with --data.")
    ] = None,
    headers: Annotated[
        list[str] | None,
        typer.Option("--header", "-H", metavar="'NAME: VALUE'", help="Repeatable."),
    ] = None,
    perfetto: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write for Perfetto.")
    ] = None,
    otlp: Annotated[Path | None, typer.Option(metavar="FILE", help="Write as OTLP's JSON.")] = None,
    as_json: AsJson = False,
    target: Deployed = "auto",
) -> None:
    """Send a request to the running app, and print where its time went."""
    (ask, status), client_ns, id_ = _app(target), None, path
    if path and not re.fullmatch(r"[0-9a-fA-F]{6,32}", path):
        if not (app := status())["url"]:
            raise UsageError("the app has no routes")
        id_, client_ns, answer = traced_request.send(app, path, method, data, headers or [])
        time.sleep(SETTLE_S)
        if all(it.id != id_ for it in traces.assemble(ask("traces"))):
            raise OffpathError(f"the request was not traced; the gateway answered {answer}")
    found = [_find(ask, id_)] if id_ else traces.assemble(ask("traces"))
    for file, export in (perfetto, trace_formats.perfetto), (otlp, trace_formats.otlp):
        if file:
            file.write_text(json.dumps(export(found)) + "\n")
    if as_json:
        print_json(
            [
                {
                    "id": it.id,
                    "route": it.root.name,
                    "status": it.status,
                    "client_ns": client_ns,
                    "hops": [*map(asdict, it.root.path())],
                }
                for it in found
            ]
        )
    elif id_:
        _show(found[0], client_ns)
    elif found:
        rows = [(it.id, it.root.name, it.status, _ms(it.root.end)) for it in found[-MOST_LISTED:]]
        print_table(["trace", "route", "status", "took (ms)"], rows)
    else:
        print("no request has been traced; give a path, or set `trace` in [gateway]")
