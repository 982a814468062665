"""`offpath deploy`."""

from pathlib import Path
from typing import Annotated

import typer

from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory


def _folders(assignments: list[str]) -> dict[str, Path]:
    folders = {}
    for assignment in assignments:
        architecture, _, folder = assignment.partition("=")
        if architecture.lower() not in {"amd64", "arm64"} or not folder:
            raise UsageError(f"--programs takes amd64=DIR or arm64=DIR, not {assignment!r}")
        if not Path(folder, "offpathd").expanduser().is_file():
            raise UsageError(f"--programs: there is no offpathd in {folder}")
        folders[architecture.lower()] = Path(folder).expanduser()
    return folders


def deploy(
    inventory: Annotated[Path, typer.Argument(help="The cluster's inventory.", readable=False)],
    app: Annotated[
        Path | None, typer.Option(help="A manifest, in place of `cluster.app`.", readable=False)
    ] = None,
    remove_app: Annotated[
        bool, typer.Option("--remove-app", help="Stop and remove the deployed app.")
    ] = False,
    only: Annotated[
        list[str] | None, typer.Option(metavar="MACHINE", help="Leave the others alone.")
    ] = None,
    new_host_key: Annotated[
        list[str] | None, typer.Option(metavar="MACHINE", help="Accept the key that it has now.")
    ] = None,
    programs: Annotated[
        list[str] | None,
        typer.Option(metavar="ARCH=DIR", help="Your own build of the programs."),
    ] = None,
    workloads: Annotated[
        bool, typer.Option("--workloads", help="Add what HeteroPod's and λ-NIC's experiments run.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Only show what would change.")] = False,
) -> None:
    """Provision the machines of an inventory over SSH, and start its app."""
    from offpath.provision.deploy import provisioning

    prerequisites.provide("core")
    has_dpus = bool(Inventory(inventory).with_role("dpu"))
    prerequisites.provide("stack", "netns", "lambdas", "deploy", *["dpu"] * has_dpus)
    prerequisites.provide(*["dpu-lambdas"] * (has_dpus and workloads))
    outcome = provisioning.deploy(
        inventory,
        app=app,
        remove_app=remove_app,
        only=only or [],
        new_host_keys=new_host_key or [],
        programs=_folders(programs or []),
        only_checks=check,
        has_workloads=workloads,
    )
    print(f"offpath: {outcome}")
