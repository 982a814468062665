"""`offpath image build`."""

import json
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

from offpath import __version__
from offpath.base.errors import OffpathError
from offpath.provision.bfb import pack
from offpath.provision.image import disk, heteropod, initramfs, output, payload, system
from offpath.provision.image.kernel import Kernel
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree


def _say(news: str) -> None:
    print(f"offpath: {news}", file=sys.stderr, flush=True)


def _missing_drivers(spec: Spec, linux: Kernel) -> dict[str, str]:
    return {name: use for name, use in spec.role.drivers.items() if name not in linux.config}


def _write_ram_image(folder: Path, spec: Spec, tree: Tree, linux: Kernel) -> None:
    role, kernel, initrd = spec.role, folder / "kernel", folder / "initrd"
    kernel.write_bytes(linux.image())
    initramfs.with_the_system(initrd, tree, linux)
    (folder / "cmdline").write_text(f"{spec.cmdline}\n")
    if not role.is_dpu:
        script = f"#!ipxe\nkernel kernel initrd=initrd {spec.cmdline}\ninitrd initrd\nboot\n"
        (folder / "netboot.ipxe").write_text(script)
    if role.device and (spec.base or not role.is_bluefield):
        pack.pack(
            base=spec.base,
            kernel=kernel,
            initrd=initrd,
            device=role.device,
            cmdline=spec.cmdline,
            out=folder / f"{role.name}.bfb",
        )


def _write_index(folder: Path, spec: Spec, tree: Tree, linux: Kernel) -> None:
    status = tree.find("var/lib/dpkg/status").read_text(errors="replace")
    index = {
        "offpath": __version__,
        "role": spec.role.name,
        "architecture": spec.role.architecture,
        "files": sorted(it.name for it in folder.iterdir()),
        "kernel": linux.release,
        "missing_drivers": list(_missing_drivers(spec, linux)),
        "packages": dict(re.findall(r"^Package: (\S+).*?^Version: (\S+)", status, re.M | re.S)),
    }
    (folder / output.INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _warn(spec: Spec, linux: Kernel) -> None:
    if missing := _missing_drivers(spec, linux):
        lines = "".join(f"\n  {name}, for {use}" for name, use in missing.items())
        _say(
            f"warning: Linux {linux.release} lacks these; pass one that has them as --kernel{lines}"
        )
    if not spec.keys:
        _say("warning: nobody can log in to this image; pass an --inventory that has `ssh.keys`")


def build(spec: Spec, out: Path) -> None:
    # The binaries were linked against this machine's libraries, so the image is of its release.
    if platform.freedesktop_os_release()["ID"] != "debian" or platform.machine() != "x86_64":
        raise OffpathError("building an image needs Debian on x86-64; elsewhere, use the flake's")
    payload.units()
    spec.check()
    heteropod.check(spec)
    role = spec.role
    with output.replacing(out) as folder, tempfile.TemporaryDirectory(prefix="offpath-") as work:
        # What is made from here on is in the image, or holds no secret.
        os.umask(0o022)
        _say(f"unpacking Debian for {role.architecture}")
        tree = system.unpack(spec, Path(work).resolve())
        linux = Kernel.only_in(tree.root)
        _say(f"setting up the {role.name} system")
        system.configure(tree, spec, linux)
        if spec.wants("netboot"):
            _say("packing it to run from RAM")
            _write_ram_image(folder, spec, tree, linux)
        # It goes last, as it adds to the tree.
        if spec.wants("disk") and not role.is_dpu:
            _say("writing the disk")
            disk.write(folder / "disk.img", tree, linux, f"Offpath {role.name}", spec.cmdline)
        _write_index(folder, spec, tree, linux)
        _warn(spec, linux)
