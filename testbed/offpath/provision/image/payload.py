"""Offpath's own files, as they are installed on Debian: in an image, or by `offpath deploy`."""

from pathlib import Path

import offpath
from offpath import installation
from offpath.base.errors import OffpathError
from offpath.installation import Architecture
from offpath.provision.image.tree import Tree

HOME = "usr/lib/offpath"
UNITS = "usr/lib/systemd/system"
_EVERYWHERE = ["offpathd", "offpath-load", "offpath-netns", "offpath-socket"]
_EXAMPLES = ["offpath-boutique", "offpath-boutique-http", "offpath-echo", "offpath-wordcount"]
_MEASURING = ["offpath-bench-channel", "offpath-shared-qp", "offpath-verbs"]
#: No function runs on a DPU, but HeteroPod has whole pods there.
PROGRAMS = {
    "amd64": [*_EVERYWHERE, *_MEASURING, *_EXAMPLES],
    "arm64": [*_EVERYWHERE, "offpath-boutique-http"],
}
LIBRARIES = {
    "amd64": [
        "liboffpath_socket.so",
        "liboffpath.so",
        "liboffpath_python.so",
        "liboffpath_verbs_preload.so",
    ],
    "arm64": ["liboffpath_socket.so"],
}
#: They take minutes more to build, and are left out where that has not been done.
_LAMBDAS = ["offpath-lambda", "offpath-lambda-build"]


def units() -> Path:
    if (folder := installation.root() / "pkgs/systemd").is_dir():
        return folder
    # Nix's has no such folder, and its binaries need the store.
    raise OffpathError(
        "this installation cannot make files for Debian; run ./offpath in a checkout"
    )


def binaries(architecture: Architecture) -> dict[str, Path]:
    """By name."""
    folder = installation.binaries(architecture)
    names = [*PROGRAMS[architecture], *LIBRARIES[architecture]]
    if missing := [name for name in names if not (folder / name).is_file()]:
        part = "stack netns" if architecture == "amd64" else "dpu"
        raise OffpathError(
            f"{missing[0]} is not built for {architecture}; run `offpath setup {part}`"
        )
    names += [name for name in _LAMBDAS if (folder / name).is_file()]
    return {name: folder / name for name in names}


def stage(architecture: Architecture, into: Path) -> None:
    tree, sources = Tree(into), units()
    for name, file in binaries(architecture).items():
        tree.copy(file, f"{HOME}/{name}")
        tree.link(f"usr/{'lib' if name.endswith('.so') else 'bin'}/{name}", f"/{HOME}/{name}")
    # It is built against the machine's own DPDK.
    for name in ("Makefile", "shim.c"):
        tree.copy(installation.root() / "stack/drivers/dpdk/shim" / name, "usr/share/offpath/dpdk/")
    if architecture == "amd64":
        tree.copy(installation.root() / "stack/ffi/include/offpath.h", "usr/include/")
        package = Path(offpath.__file__).parent
        for file in (file for pattern in installation.LIBRARY for file in package.glob(pattern)):
            tree.copy(file, f"usr/lib/python3/dist-packages/offpath/{file.relative_to(package)}")
    for name, place in {
        "offpath.service": f"{UNITS}/",
        "offpath.path": f"{UNITS}/",
        "sysusers.conf": "usr/lib/sysusers.d/offpath.conf",
        "tmpfiles.conf": "usr/lib/tmpfiles.d/offpath.conf",
        "70-offpath.rules": "usr/lib/udev/rules.d/",
        "containers.conf": "usr/share/offpath/",
        "fstack.conf": "usr/share/offpath/",
        "sk-msg.conf": "usr/share/offpath/",
    }.items():
        tree.copy(sources / name, place)
