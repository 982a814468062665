"""`offpath image`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from offpath.base import prerequisites
from offpath.provision.workloads import COMPILERS, DPDK, ON_A_DPU, ON_A_HOST

app = typer.Typer(no_args_is_help=True, help="Build the Debian flavour of the images.")

ROLES = (
    "worker, ingress, control, client, bluefield2, bluefield3, virtual, or dpu for the inventory's."
)


def _path(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, readable=False)


@app.command()
def build(
    role: Annotated[str, typer.Argument(help=ROLES)],
    inventory: Annotated[Path | None, _path("FILE", "For SSH keys and hugepages.")] = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="DIR", help="Not build/images/ROLE.", readable=False),
    ] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", metavar="disk|netboot", help="Only this one.")
    ] = None,
    base: Annotated[Path | None, _path("BFB", "NVIDIA's firmware, to pack a BFB on.")] = None,
    append: Annotated[str, typer.Option(help="More arguments for the kernel.")] = "",
    kernel: Annotated[list[Path] | None, _path("DEB", "In place of Debian's; repeatable.")] = None,
    packages: Annotated[
        list[str] | None,
        typer.Option("--package", metavar="NAME|DEB|DIR", help="Such as DOCA's; repeatable."),
    ] = None,
    workloads: Annotated[
        bool, typer.Option("--workloads", help="Add what HeteroPod's and λ-NIC's experiments run.")
    ] = False,
    programs: Annotated[Path | None, _path("DIR", "Your own build of offpathd and others.")] = None,
    fstack: Annotated[Path | None, _path("DIR", "Your F-Stack, for the gateway.")] = None,
    k3s: Annotated[Path | None, _path("FILE", "Your k3s binary.")] = None,
    grafana: Annotated[Path | None, _path("DEB", "Your Grafana, for the control node.")] = None,
) -> None:
    """Build the image for every machine of a role, and print its folder."""
    from offpath.base.inventory import Inventory
    from offpath.provision.image import build, roles, spec

    def export_dashboards(folder: Path) -> None:
        # It imports every experiment, which takes seconds.
        from offpath.dashboard import provisioning

        provisioning.export(folder)

    prerequisites.provide("core", "images")
    cluster = Inventory(inventory) if inventory else None
    found = roles.find(role, cluster)
    measured = (ON_A_DPU if found.is_dpu else [*ON_A_HOST, *COMPILERS, *DPDK]) * workloads
    wanted = spec.Spec(
        role=found,
        inventory=cluster,
        formats=[it.strip().lower() for it in formats or []],
        append=append.strip(),
        base=base,
        packages=[it for word in [*(packages or []), *measured] for it in spec.packages_in(word)],
        kernel=kernel or [],
        programs=programs,
        fstack=fstack,
        k3s=k3s,
        grafana=grafana,
        export_dashboards=export_dashboards,
    )
    parts = ["dpu", "dpu-lambdas"] if wanted.role.is_dpu else ["stack", "netns", "lambdas"]
    if k3s:
        parts += ["guests", "dpu-k8s"] if wanted.role.is_dpu else ["k8s"]
    prerequisites.provide(*parts)
    out = out or Path("build/images", wanted.role.name)
    build.build(wanted, out)
    print(out)
