"""`offpath bfb`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from offpath.base import prerequisites
from offpath.base.errors import UsageError

app = typer.Typer(no_args_is_help=True, help="Pack, inspect and flash BlueField boot streams.")

File = Annotated[Path, typer.Argument(help="A BFB.", readable=False)]
A_DAY = 86400


@app.command()
def pack(
    base: Annotated[Path, typer.Option(help="NVIDIA's firmware: default.bfb.", readable=False)],
    kernel: Annotated[Path, typer.Option(help="An uncompressed arm64 Image.", readable=False)],
    initrd: Annotated[Path, typer.Option(help="The whole system.", readable=False)],
    device: Annotated[str, typer.Option(metavar="bf2|bf3", help="The card.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The BFB to write.", readable=False)],
    cmdline: Annotated[str | None, typer.Option(help="In place of the card's default.")] = None,
    install: Annotated[
        bool, typer.Option("--install", help="Make it erase the card's eMMC and install itself.")
    ] = False,
    disk: Annotated[str | None, typer.Option(help="Install there, not on /dev/mmcblk0.")] = None,
) -> None:
    """Make a BFB that runs a kernel and an initramfs from RAM."""
    from offpath.provision.bfb import installer, pack

    pack.pack(
        base=base,
        kernel=kernel,
        initrd=initrd,
        device=device,
        out=out,
        cmdline=cmdline,
        install=installer.chosen(install, disk),
    )


@app.command()
def inspect(
    file: File,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    extract: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write kernel, initrd and cmdline there.")
    ] = None,
) -> None:
    """Check a BFB, and show what it holds and what it would do."""
    from offpath.provision.bfb import contents

    with contents.opened(file) as bfb:
        found = bfb.summary()
        if extract:
            bfb.extract(extract)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    images = found.pop("images")
    for key, value in found.items():
        text = (", ".join(value) if isinstance(value, list) else value and str(value)) or "none"
        print(f"{key.replace('_', ' '):12} {text if text.isprintable() else ascii(text)}")
    print(f"\n{'image':18} {'id':>2}  version  {'bytes':>10}")
    for image in images:
        print("{name:18} {id:2}  {version:7}  {size:10}".format_map(image))


@app.command()
def flash(
    file: File,
    rshim: Annotated[
        str | None, typer.Option(metavar="DIR", help="The card's; /dev/rshim0 by default.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="[USER@]HOST[:PORT]", help="Where that is, over SSH.")
    ] = None,
    ssh_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of ~/.ssh/config.")
    ] = None,
    inventory: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take host and rshim from there.")
    ] = None,
    node: Annotated[str | None, typer.Option(help="Whose DPU, in the inventory.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Reset the card unasked.")] = False,
    install: Annotated[
        bool, typer.Option("--install", help="Allow a file that erases the card's disk.")
    ] = False,
    wait: Annotated[bool, typer.Option(help="Until the card says that it is up.")] = True,
    stall_timeout: Annotated[
        int, typer.Option(min=1, max=A_DAY, help="Seconds for which the card may take no data.")
    ] = 600,
    boot_timeout: Annotated[
        int, typer.Option(min=1, max=A_DAY, help="Seconds from the last byte until it is up.")
    ] = 1800,
) -> None:
    """Reset a BlueField and boot it from a BFB."""
    from offpath.provision.bfb import flash, route

    if inventory and (rshim or host or ssh_config):
        raise UsageError("--inventory says where the rshim is; leave out the other flags that do")
    if node and not inventory:
        raise UsageError("--node names a node of an inventory; add --inventory FILE")
    if ssh_config and host is None:
        raise UsageError("--ssh-config is for another machine; add --host")
    prerequisites.provide(*["core"] * bool(inventory))
    if inventory:
        from offpath.base.inventory import Inventory
        from offpath.targets.vm.lab import control

        server = route.host_in(cluster := Inventory(inventory), node)
        if control.is_dpu(folder := Path(server.table["dpu"]["rshim"])):
            print(control.flash(file, folder, wait))
            return
        found = route.through(cluster, server)
    else:
        found = route.to(rshim, host, ssh_config)
    options = flash.Options(yes, install, wait, stall_timeout, boot_timeout)
    print(flash.flash(file, found, options))
