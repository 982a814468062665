"""What makes a BFB install itself, for dpu-images/bluefield/offpath-install to act on.

A running kernel can get back neither its own file nor its initramfs. So copies of both go into an
archive in front of the initramfs, and Linux unpacks the two archives into one root.
"""

import re
import stat

from offpath.base import cpio
from offpath.base.errors import UsageError
from offpath.provision.bfb.stream import Span

EMMC = "/dev/mmcblk0"
ARGUMENT = "offpath.install"
_FOLDER = "offpath-install"


def chosen(install: bool, disk: str | None) -> str | None:
    """The disk that the flags --install and --disk ask for."""
    if disk is not None and not install:
        raise UsageError("--disk says where to install; add --install, or leave it out")
    return (EMMC if disk is None else disk) if install else None


def target(cmdline: str) -> str | None:
    """The disk that a boot with these arguments erases."""
    found = re.search(rf'(?:^|[\s"]){re.escape(ARGUMENT)}(?:=(\S*)|[\s"]|$)', cmdline)
    return found and (found[1] or EMMC)


def archive(kernel: Span, initrd: Span, cmdline: str, disk: str) -> list[Span]:
    if not re.fullmatch(r"/dev/[\w/:.-]+", disk, re.ASCII):
        raise UsageError(f"'{disk}' names no disk of the DPU; use one such as {EMMC}")
    files = {
        "Image": kernel,
        "initramfs": initrd,
        "arguments": Span.of(cmdline.encode()),
        "disk": Span.of(disk.encode()),
    }
    parts = _entry(_FOLDER, stat.S_IFDIR | 0o700, Span.of(b""))
    for name, data in files.items():
        parts += _entry(f"{_FOLDER}/{name}", stat.S_IFREG | 0o600, data)
    return parts + _entry(cpio.TRAILER, 0, Span.of(b""))


def _entry(name: str, mode: int, data: Span) -> list[Span]:
    return [Span.of(cpio.header(name, mode, data.size)), data, Span.of(cpio.padding(data.size))]
