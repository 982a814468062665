"""The commands that measure, and show what was measured."""

from collections.abc import Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import typer

from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.cli.conventions import (
    AsJson,
    RunDirectory,
    TargetName,
    become,
    print_json,
    print_table,
)


def _ids(incomplete: str) -> list[str]:
    from offpath.runner import catalogue

    ids = [it.id for it in catalogue.everything()]
    names = ["all", *dict.fromkeys(it.partition("/")[0] for it in ids), *ids]
    return [it for it in names if it.startswith(incomplete)]


def list_experiments(as_json: AsJson = False) -> None:
    """List the experiments."""
    from offpath.runner import catalogue

    found = catalogue.everything()
    if as_json:
        fields = ["id", "title", "needs", "targets"]
        print_json([{field: getattr(it, field) for field in fields} for it in found])
    else:
        rows = [(it.id, ", ".join(it.targets), it.title) for it in found]
        print_table(["id", "targets", "title"], rows)


def run(
    ids: Annotated[
        list[str] | None,
        typer.Argument(help="Such as nadino/fig16, nadino, all or mine.py.", autocompletion=_ids),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer points, shorter samples.")] = False,
    target: TargetName = "auto",
    out: Annotated[Path | None, typer.Option(help="A new folder for the run.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the order of the samples.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the run in --out, or else the latest.")
    ] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Change a parameter, or a key of the manifest."
        ),
    ] = None,
) -> None:
    """Run experiments, and print the path of their report."""
    from offpath.runner.request import Request

    request = Request(
        names=ids or [],
        target=target,
        out=out,
        quick=quick,
        seed=seed,
        assignments=assignments or [],
    )
    report, succeeded = request.resume() if resume else request.start()
    print(report)
    raise typer.Exit(0 if succeeded else 1)


def report(
    directory: RunDirectory,
    files: Annotated[
        list[Path] | None, typer.Option("--experiment", help="The file of an experiment of yours.")
    ] = None,
) -> None:
    """Redraw a run's figures, verdicts and report from its samples."""
    from offpath.results import store
    from offpath.runner import analysis, catalogue, live

    store.Run.open(directory)
    known = catalogue.everything(files or [])
    with store.lock(directory):
        print(analysis.redraw(store.Run.open(directory), known))
    live.replay(directory)


def compare(
    a: RunDirectory,
    b: RunDirectory,
    points: Annotated[bool, typer.Option("--points", help="A row for each point.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show what changed from run A to run B: set-up, measures and verdicts."""
    from offpath.results import comparison, store

    found = comparison.compare(store.Run.open(a), store.Run.open(b), points)
    if as_json:
        print_json(asdict(found))
        return
    measures = ["experiment", "series", "measure", "A", "B", "change (95% CI)", "significant"]
    tables: list[tuple[list[str], Sequence[Sequence[object]]]] = [
        (["set-up", "A", "B"], [astuple(it) for it in found.set_up] or [("the same", "", "")]),
        (["disturbed", "A", "B"], [astuple(it) for it in found.disturbed]),
        (measures, [change.as_row() for change in found.changes]),
        (["verdict", "A", "B"], [astuple(it) for it in found.verdicts]),
        (["not compared", "why"], list(found.left_out.items())),
    ]
    for index, (header, rows) in enumerate(table for table in tables if table[1]):
        print(end="\n" * (index > 0))
        print_table(header, rows)
    if found.judged:
        print(f"\n{found.agreeing} of the {found.judged} verdicts that need no hardware agree")


def sim(
    scenario: Annotated[Path | None, typer.Argument(help="A scenario.", readable=False)] = None,
    kernel: Annotated[str | None, typer.Option(help="A C file or a built-in, run alone.")] = None,
    pcap: Annotated[str | None, typer.Option(metavar="FILE", help="A capture or a trace.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write for Perfetto.")] = None,
    packets: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each packet's times as CSV.")
    ] = None,
    dump: Annotated[str | None, typer.Option(metavar="DIR", help="Write tenants' memory.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="In place of the scenario's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate an on-path SmartNIC that runs tenants' C kernels."""
    options = {"kernel": kernel, "pcap": pcap, "seed": seed}
    options |= {"trace": trace, "packets": packets, "dump": dump}
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    given += ["--json"] * as_json + (["--", str(scenario)] if scenario else [])
    become("offpath-sim", ["run", *given])


def bench(
    names: Annotated[list[str] | None, typer.Argument(help="All if none is named.")] = None,
    as_json: AsJson = False,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer, shorter samples.")] = False,
    nightcore: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Your own build of Nightcore.")
    ] = None,
) -> None:
    """Measure Offpath beside its peers.

    The names are boutique, echo, python, nightcore, growth, engines, roundtrip, idle, overload,
    sockperf, connections, nginx, redis, memcached, postgres, node, lambdas, image, cores and
    starts.
    """
    from offpath import bench

    prerequisites.provide("stack", "tools", *bench.parts(names or [], nightcore))
    results = bench.run(names or [], quick, nightcore)
    if as_json:
        print_json([result.as_json() for result in results])
    else:
        header = ["benchmark", "comparison", "ours", "peer", "result (95% CI)", "goal", "met"]
        print_table(header, [result.as_row() for result in results])


def dashboard(
    runs: Annotated[list[Path] | None, typer.Argument(help="Stored runs to show.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Grafana's; 0 for any.")] = 3000,
    prometheus_port: Annotated[int, typer.Option(min=0, max=65535, help="0 for any.")] = 9090,
    experiment: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Add panels for your own experiment.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only write the dashboards' JSON there.")
    ] = None,
    scrape: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="Also read a daemon's or a broker's --metrics."),
    ] = None,
) -> None:
    """Serve Prometheus and Grafana, or else the live report, on loopback until it is stopped."""
    from offpath.dashboard import provisioning, serve

    if export and runs:
        raise UsageError("--export starts nothing, so it cannot show runs; leave one of them out")
    if export and scrape:
        raise UsageError("--export starts nothing, so it cannot scrape; leave one of them out")
    if export:
        provisioning.export(export, experiment or [])
    else:
        prerequisites.provide("metrics")
        serve.serve(runs or [], experiment or [], port, prometheus_port, scrape or [])
