"""Adds a kernel and an initramfs to NVIDIA's firmware."""

import os
import re
from contextlib import nullcontext
from pathlib import Path

from offpath.base import replace
from offpath.base.errors import UsageError
from offpath.base.text import decode
from offpath.provision.bfb import contents, devices, installer, stream
from offpath.provision.bfb.stream import IDS, Image, Span

# UEFI shows the stream as a file system with this GUID, holding `Image` and `initramfs`.
BOOT_PATH = "VenHw(F019E406-8C9C-11E5-8797-001ACA00BFC4)/Image"
# arm64's COMMAND_LINE_SIZE, less the final zero. Linux drops the rest in silence.
MAX_CMDLINE_BYTES = 2047


def pack(
    *,
    base: Path | None,
    kernel: Path,
    initrd: Path,
    device: str,
    out: Path,
    cmdline: str | None = None,
    install: str | None = None,
) -> None:
    """Writes a BFB that runs from RAM, or that installs itself on the disk `install`.

    With no `base` it has no firmware, and only a virtual DPU can boot it.
    """
    card = devices.find(device)
    cmdline = card.cmdline if cmdline is None else _completed(cmdline)
    with (
        contents.opened(base) if base else nullcontext() as firmware,
        stream.open_input(kernel) as kernel_file,
        stream.open_input(initrd) as initrd_file,
    ):
        if firmware and (fault := firmware.base_fault(card)):
            raise UsageError(
                f"{base} {fault}; "
                "use default.bfb from a release of NVIDIA's mlxbf-bootimages that knows the card"
            )
        linux, initramfs = Span.of(kernel_file), [Span.of(initrd_file)]
        if fault := devices.kernel_fault(linux):
            raise UsageError(f"{kernel} {fault}")
        if not initramfs[0].size:
            raise UsageError(f"{initrd} is empty; a BFB's whole system is in its initramfs")
        if install is not None:
            initramfs = installer.archive(linux, initramfs[0], cmdline, install) + initramfs
            cmdline = _with(cmdline, f"{installer.ARGUMENT}={install}")
        if len(cmdline) > MAX_CMDLINE_BYTES:
            raise UsageError(
                f"the kernel's arguments have {len(cmdline)} bytes, "
                f"and Linux reads only {MAX_CMDLINE_BYTES}; shorten --cmdline"
            )
        ours = [
            Image(IDS["boot-desc"], 0, [Span.of(card.description.encode())]),
            Image(IDS["boot-path"], 0, [Span.of(BOOT_PATH.encode())]),
            *(Image(IDS["boot-args"], version, [Span.of(cmdline.encode())]) for version in (0, 2)),
            Image(IDS["image"], 0, [linux]),
            Image(IDS["initramfs"], 0, initramfs),
        ]
        # In every version, since a card would prefer a higher one of the base's to ours.
        theirs = firmware.images if firmware else []
        kept = [it for it in theirs if all(it.id != image.id for image in ours)]
        with replace.replacing(out, [*filter(None, [base]), kernel, initrd]) as file:
            stream.write(kept + ours, file)


def _completed(cmdline: str) -> str:
    cmdline = decode(os.fsencode(cmdline), "replace").strip()
    if not (cmdline.isascii() and cmdline.isprintable()):
        raise UsageError("--cmdline must be one line of printable ASCII")
    if installer.target(cmdline):
        raise UsageError(f"{installer.ARGUMENT} does not work by itself; pass --install instead")
    return cmdline if re.search(r"(^| )initrd=", cmdline) else _with(cmdline, "initrd=initramfs")


def _with(cmdline: str, argument: str) -> str:
    # What follows `--` goes to init.
    kernels, dashes, inits = f" {cmdline} ".partition(" -- ")
    return f"{kernels.rstrip()} {argument}{dashes}{inits}".strip()
