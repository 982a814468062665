"""The `offpath` command. Commands import what they need, so that the quick ones start quickly."""

import json
import os
import signal
import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import typer

from offpath import __version__, apps
from offpath.bfb import command as bfb
from offpath.cluster import command as cluster
from offpath.errors import OffpathError, UsageError
from offpath.image import command as image
from offpath.kubernetes import command as kubernetes
from offpath.lambdas import command as lambdas
from offpath.verbs import command as verbs

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(bfb.app, name="bfb")
app.add_typer(image.app, name="image")
app.add_typer(kubernetes.app, name="kubernetes")
app.add_typer(lambdas.app, name="lambda")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
TargetName = Annotated[
    str, typer.Option("--target", help="Where to run: auto, local, vm or an inventory file.")
]
Deployed = Annotated[
    str, typer.Option("--target", help="An inventory file, for the app deployed on it.")
]
RunDirectory = Annotated[Path, typer.Argument(help="The folder of a run.", readable=False)]
ManifestFile = Annotated[Path, typer.Argument(help="An app manifest.", readable=False)]


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*("-" if cell is None else str(cell) for cell in row))
    width = None if sys.stdout.isatty() else 1000
    lines = Console(markup=False, emoji=False, width=width).render_lines(table, pad=False)
    print("\n".join("".join(part.text for part in line).rstrip() for line in lines))


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A reproducible testbed for DPU-offloaded serverless computing."""
    if version:
        print(f"offpath {__version__}")
        raise typer.Exit


@app.command("list")
def list_experiments(as_json: AsJson = False) -> None:
    """List the experiments."""
    from offpath.lab import catalogue

    found = catalogue.select(["all"])
    if as_json:
        fields = ["id", "title", "needs", "targets"]
        _print_json([{field: getattr(it, field) for field in fields} for it in found])
    else:
        rows = [(it.id, ", ".join(it.targets), it.title) for it in found]
        _print_table(["id", "targets", "title"], rows)


@app.command()
def run(
    ids: Annotated[
        list[str] | None, typer.Argument(help="Such as nadino/fig16, nadino, all or mine.py.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer points, shorter samples.")] = False,
    target: TargetName = "auto",
    out: Annotated[Path | None, typer.Option(help="A new folder for the run.")] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the order of the samples.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the run in --out, or else the latest.")
    ] = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a parameter.")
    ] = None,
) -> None:
    """Run experiments, and print the path of their report."""
    from offpath.lab.order import Order

    order = Order(
        names=ids or [],
        target=target,
        out=out,
        quick=quick,
        seed=seed,
        assignments=assignments or [],
    )
    report, succeeded = order.resume() if resume else order.start()
    print(report)
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def report(
    directory: RunDirectory,
    files: Annotated[
        list[Path] | None, typer.Option("--experiment", help="The file of an experiment of yours.")
    ] = None,
) -> None:
    """Redraw a run's figures, verdicts and report from its samples."""
    from offpath import live
    from offpath.lab import analysis, catalogue
    from offpath.results import store

    store.Run.open(directory)
    known = catalogue.select(["all", *map(str, files or [])])
    with store.lock(directory):
        print(analysis.redraw(store.Run.open(directory), known))
    live.replay(directory)


@app.command()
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
        _print_json(asdict(found))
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
        _print_table(header, rows)
    if found.judged:
        print(f"\n{found.agreeing} of the {found.judged} verdicts that need no hardware agree")


@app.command()
def up(
    file: ManifestFile,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT")] = None,
    target: TargetName = "auto",
) -> None:
    """Serve an app until SIGINT or SIGTERM."""
    from offpath import targets

    targets.find(target).serve(file, listen)


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
    broker: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A broker of your own.")
    ] = None,
) -> None:
    """Run an unmodified program with hetero-socket on for loopback TCP."""
    from offpath import installation

    program = installation.program("offpath-socket")
    # Python ignores these two, and the command would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    options = [] if broker is None else [f"--broker={broker}"]
    os.execv(program, [program, "exec", *options, "--", *command])


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A manifest or an inventory.", readable=False)],
) -> None:
    """Validate a manifest or an inventory, and print it as JSON with the defaults filled in."""
    _print_json(apps.check(file))


@app.command()
def status(as_json: AsJson = False, target: Deployed = "auto") -> None:
    """Show the running app's processes and pools."""
    from offpath.targets import desk

    service = cluster.service_on(target)
    found = service.status() if service else desk.ask("status") or apps.status()
    if as_json:
        _print_json(found)
        return
    print(found["url"] or "no routes", "(ready)" if found["ready"] else "(not ready)")
    if (gateway := found.get("gateway")) and gateway["max"] > 1:
        print(apps.describe_workers(gateway))
    for function in found.get("elastic", []):
        print(apps.describe_replicas(function))
    for machine, cause in found.get("silent", {}).items():
        print(f"{machine}: {cause}")
    where = [key for key in ("guest", "machine") if any(key in it for it in found["processes"])]
    for part, columns in [
        ("processes", ["name", "role", "node", *where, "pid", "restarts"]),
        ("pools", ["tenant", "node", "total", "in_use"]),
    ]:
        print()
        _print_table(columns, [[row[column] for column in columns] for row in found[part]])


@app.command()
def weight(
    tenant: Annotated[str, typer.Argument(help="A tenant of the running app.")],
    weight: Annotated[int, typer.Argument(help="Its new weight.")],
    target: Deployed = "auto",
) -> None:
    """Change a tenant's share of each link while the app runs."""
    from offpath.targets import desk

    if service := cluster.service_on(target):
        service.set_weight(tenant, weight)
    elif not desk.ask("weight", tenant, weight):
        apps.set_weight(tenant, weight)


@app.command()
def reload() -> None:
    """Read the running app's manifest again, and change its routes while it serves."""
    from offpath.targets import desk

    if not desk.ask("reload"):
        apps.reload()


@app.command()
def sim(
    scenario: Annotated[Path | None, typer.Argument(help="A scenario.", readable=False)] = None,
    kernel: Annotated[str | None, typer.Option(help="A C file or a built-in, run alone.")] = None,
    pcap: Annotated[str | None, typer.Option(metavar="FILE", help="Packets to replay.")] = None,
    trace: Annotated[str | None, typer.Option(metavar="FILE", help="Write for Perfetto.")] = None,
    dump: Annotated[str | None, typer.Option(metavar="DIR", help="Write tenants' memory.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="In place of the scenario's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Simulate an on-path SmartNIC that runs tenants' C kernels."""
    from offpath import sim

    files = {"kernel": kernel, "pcap": pcap, "trace": trace, "dump": dump}
    sim.become_simulator(scenario, {**files, "seed": seed, "json": as_json})


@app.command()
def bench(
    names: Annotated[list[str] | None, typer.Argument(help="All if none is named.")] = None,
    as_json: AsJson = False,
    quick: Annotated[bool, typer.Option("--quick", help="Fewer, shorter samples.")] = False,
) -> None:
    """Measure Offpath beside its peers.

    The names are boutique, echo, engines, roundtrip, idle, overload, sockperf, connections, nginx,
    redis, memcached, postgres, node, lambdas and starts.
    """
    from offpath import bench, provisions

    provisions.fetch(bench.needs(names or []))
    results = bench.run(names or [], quick)
    if as_json:
        _print_json([result.as_json() for result in results])
    else:
        header = ["benchmark", "comparison", "ours", "peer", "result (95% CI)", "goal", "met"]
        _print_table(header, [result.as_row() for result in results])


@app.command()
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
    """Serve Prometheus and Grafana on loopback until SIGINT or SIGTERM."""
    from offpath import provisions
    from offpath.dashboard import provisioning, serve

    if export and runs:
        raise UsageError("--export starts nothing, so it cannot show runs; leave one of them out")
    if export and scrape:
        raise UsageError("--export starts nothing, so it cannot scrape; leave one of them out")
    if export:
        provisioning.export(export, experiment or [])
    else:
        provisions.fetch(["prometheus"])
        serve.serve(runs or [], experiment or [], port, prometheus_port, scrape or [])


app.command()(cluster.deploy)
app.command(context_settings=verbs.PASS_THROUGH)(verbs.verbs)


@app.command()
def setup(
    parts: Annotated[list[str], typer.Argument(help="Such as containers, clang or dpdk.")],
) -> None:
    """Fetch outside programs, as ci/setup does in a checkout."""
    from offpath import provisions

    provisions.set_up([it.lower() for it in parts])


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show what this machine can run, and how to get the rest."""
    from offpath import doctor

    checks = doctor.examine()
    if as_json:
        _print_json({"checks": [asdict(check) for check in checks]})
        return
    rows = [(it.name, "yes" if it.ok else "no", f"{it.detail}\n{it.cure}".strip()) for it in checks]
    _print_table(["check", "ok", "detail"], rows)


def main() -> None:
    # As with Ctrl-C, whatever has been started is then stopped on the way out. A script's
    # background job starts with SIGINT ignored.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="offpath")
    except (OffpathError, OSError) as error:
        print(f"offpath: {error}", file=sys.stderr)
        sys.exit(UsageError.exit_code if isinstance(error, UsageError) else 1)
