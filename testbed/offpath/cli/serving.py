"""The commands that run an app or a program, and speak to a running app."""

import os
import select
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from offpath import apps
from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.cli.conventions import (
    AsJson,
    Deployed,
    ManifestFile,
    TargetName,
    become,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from offpath.provision.deploy.service import Service


def deployed(target: str) -> "Service | None":
    """The deployed app, if `target` names an inventory."""
    from offpath import targets
    from offpath.provision.deploy.service import Service

    prerequisites.provide("core")
    found = targets.find(target)
    return Service(found.inventory) if issubclass(found, targets.Remote) else None


def _parts_for(file: Path, is_on_guests: bool) -> list[str]:
    """What an app needs beyond the core. A mistake in it is for the supervisor to report."""
    parts = ["stack", "vm"] if is_on_guests else []
    # A pipe can be read only once.
    if not file.is_file():
        return ["stack", *parts]
    try:
        manifest = apps.check(file)
    except UsageError as error:
        # One of its programs may be ours, and not built yet.
        return ["stack"] if "offpath-" in str(error) else []
    for function in manifest.get("functions", {}).values():
        parts += prerequisites.parts_with(function.get("command", []))
        parts += ["containers"] * (function["start"] != "process") + ["stack"] * (
            "rdma" in function
        )
        if "lambda" in function:
            parts += ["lambdas", "dpu-lambdas"] if is_on_guests else ["lambdas"]
    return parts + ["dpdk"] * ("port" in manifest.get("lambdas", {}))


def up(
    file: ManifestFile,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT")] = None,
    target: TargetName = "auto",
) -> None:
    """Serve an app until SIGINT or SIGTERM."""
    from offpath import targets

    prerequisites.provide("core")
    found = targets.find(target)
    prerequisites.provide(*_parts_for(file, found is targets.Vm))
    found.serve(file, listen)


def execute(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
    broker: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A broker of your own.")
    ] = None,
) -> None:
    """Run an unmodified program with hetero-socket on for loopback TCP."""
    options = [] if broker is None else [f"--broker={broker}"]
    become("offpath-socket", ["exec", *options, "--", *command], has_our_path=False)


def check(
    file: Annotated[Path, typer.Argument(help="A manifest or an inventory.", readable=False)],
) -> None:
    """Validate a manifest or an inventory, and print it as JSON with the defaults filled in."""
    prerequisites.provide("core")
    print_json(found := apps.check(file))
    if "cluster" in found:
        from offpath.base.inventory import Inventory

        for warning in Inventory(file).warnings():
            print(f"offpath: warning: {warning}", file=sys.stderr)


def status(as_json: AsJson = False, target: Deployed = "auto") -> None:
    """Show the running app's processes and pools."""
    service = deployed(target)
    found = service.status() if service else apps.status()
    if as_json:
        print_json(found)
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
        print_table(columns, [[row[column] for column in columns] for row in found[part]])


def weight(
    tenant: Annotated[str, typer.Argument(help="A tenant of the running app.")],
    weight: Annotated[int, typer.Argument(help="Its new weight.")],
    target: Deployed = "auto",
) -> None:
    """Change a tenant's share of each link while the app runs."""
    if service := deployed(target):
        service.set_weight(tenant, weight)
    else:
        apps.set_weight(tenant, weight)


def reload(
    functions: Annotated[
        list[str] | None, typer.Argument(help="Start these anew even if their code seems the same.")
    ] = None,
) -> None:
    """Have the running app take up its new routes and code while it serves."""
    prerequisites.provide("core")
    apps.reload(functions=functions or [])


def down() -> None:
    """Stop the running app, once its open requests have their answers."""
    prerequisites.provide("core")
    process = os.pidfd_open(apps.status()["pid"])
    signal.pidfd_send_signal(process, signal.SIGTERM)
    select.select([process], [], [])
