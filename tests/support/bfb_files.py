"""Inputs for `offpath bfb`. NVIDIA's firmware may not be shipped, so the base is a stand-in."""

import random

from offpath.provision.bfb import stream
from offpath.provision.bfb.stream import IDS, Image, Span


def write_stream(path, images):
    """`images` maps (name, version) to data."""
    with path.open("wb") as out:
        stream.write([Image(IDS[n], v, [Span.of(data)]) for (n, v), data in images.items()], out)
    return path


def firmware(versions=(0, 1, 2)):
    """The stages of a real default.bfb, with noise in place of their code."""
    noise = random.Random(0).randbytes
    images = {(name, v): noise(1001 + v) for name in ("bl2", "bl31") for v in versions}
    return images | {
        ("bl33", 0): noise(4096),
        ("boot-acpi", 0): b"default",
        ("boot-desc", 0): b"Linux from mmc0",
        ("boot-path", 0): b"HD(1,GPT)/Image",
        ("boot-args", 0): b"root=/dev/mmcblk0p2",
    }


def stand_in_base(path, versions=(0, 1, 2)):
    return write_stream(path, firmware(versions))


def stand_in_kernel(size=20_003):
    """Has the header of an arm64 Image with an EFI stub."""
    return b"MZ".ljust(56, b"\0") + b"ARM\x64" + random.Random(1).randbytes(size - 60)
