"""`offpath kubernetes`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.installation import Architecture

app = typer.Typer(no_args_is_help=True, help="Images, apps as pods, and a throwaway cluster.")

ARCHITECTURES: list[Architecture] = ["amd64", "arm64"]


@app.command()
def image(
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="FILE", help="An OCI archive.", readable=False)
    ],
    name: Annotated[str | None, typer.Option(help="Not the one that the manifests use.")] = None,
    arch: Annotated[
        list[str] | None, typer.Option(metavar="amd64|arm64", help="Only this one.")
    ] = None,
    add: Annotated[
        list[str] | None, typer.Option(metavar="PROGRAM", help="Such as a function; repeatable.")
    ] = None,
) -> None:
    """Build the image with every daemon, for x86-64 and arm64, and print its name."""
    from offpath.base.replace import replacing
    from offpath.provision.kubernetes import images

    wanted = {it.strip().lower() for it in arch or ARCHITECTURES}
    if unknown := wanted.difference(ARCHITECTURES):
        raise UsageError(f"--arch is amd64 or arm64, not {min(unknown)!r}")
    chosen = [it for it in ARCHITECTURES if it in wanted]
    for_dpus = ["guests", "dpu", "dpu-k8s"] * ("arm64" in chosen)
    prerequisites.provide("kubernetes", *for_dpus)
    with replacing(out, [Path(it) for it in add or [] if Path(it).exists()]) as file:
        built = images.offpath(chosen, name or images.NAME, add or [])
        built.write(file)
    print(built.name)


@app.command("app")
def render(
    file: Annotated[Path, typer.Argument(help="An app manifest.", readable=False)],
    inventory: Annotated[Path, typer.Option(metavar="FILE", help="The cluster's.", readable=False)],
    image: Annotated[str, typer.Option(help="Has the functions' programs, on top of ours.")],
    name: Annotated[str | None, typer.Option(help="Not that of the manifest's folder.")] = None,
) -> None:
    """Print an app as Kubernetes objects, for `kubectl apply -f -`."""
    from offpath.base.inventory import Inventory
    from offpath.provision.kubernetes.app import App

    prerequisites.provide("core")
    named = file.absolute().parent.name if file.stem.lower() == "app" else file.stem
    objects = App(name or named.lower(), file, Inventory(inventory), image).objects()
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)}, indent=2))


@app.command()
def sandbox() -> None:
    """Open a shell whose kubectl leads to a throwaway cluster of a host and its DPU. Needs root."""
    import os
    import signal
    import subprocess
    import tempfile

    from offpath import installation
    from offpath.kubernetes.cluster import Cluster
    from offpath.provision.kubernetes import images

    prerequisites.provide("kubernetes")
    with (
        tempfile.TemporaryDirectory(prefix="offpath-logs-") as logs,
        Cluster(Path(logs), ["a", "a-dpu"]) as cluster,
    ):
        cluster.boot()
        cluster.join()
        cluster.install()
        cluster.registry.push(images.offpath(["amd64"], "localhost/proxy:1", ["haproxy"]))
        print(f"offpath: the cluster ends with this shell; its logs are in {logs}", flush=True)
        variables = installation.environment() | {"KUBECONFIG": cluster.api.admin}
        variables = {k: v for k, v in variables.items() if not k.lower().endswith("_proxy")}
        shell = [*cluster.network.prefix, os.environ.get("SHELL", "sh")]
        # Ctrl-C is meant for what runs in the shell.
        signal.signal(signal.SIGINT, lambda *_: None)
        status = subprocess.run(shell, env=variables, check=False).returncode
    raise typer.Exit(status)
