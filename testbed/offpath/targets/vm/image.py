"""What a guest boots: a kernel and a userland from Debian or from Nix, and an initramfs."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from offpath import installation
from offpath.base import cpio
from offpath.base.errors import OffpathError
from offpath.installation import Architecture
from offpath.provision.image.kernel import SERIES, Kernel

SETUP = "run `offpath setup vm`"
#: Those that a kernel has built in, or lacks, are passed over.
MODULES = [
    *["virtio_pci", "virtio_net", "virtio_console", "9pnet_virtio", "9p"],
    *["crc32_generic", "rdma_rxe", "rdma_ucm"],
    *["device_dax", "dax_pmem", "nd_pmem"],
]
WINDOW_BUS = {"amd64": "nfit", "arm64": "of_pmem"}


@dataclass(frozen=True)
class Image:
    architecture: Architecture
    userland: Path
    kernel: Path

    @classmethod
    def find(cls, architecture: Architecture, series: str | None = None) -> "Image":
        usual = (architecture == "amd64" and os.environ.get("OFFPATH_VM_KERNEL")) or SERIES
        series = series or usual
        home = installation.guests() / architecture
        kernels = sorted(home.glob(f"kernel-{series}/boot/vmlinuz-*"))
        if not kernels or not (home / "root").is_dir():
            raise OffpathError(f"no {architecture} guest with Linux {series} is here; {SETUP}")
        return cls(architecture, home / "root", kernels[-1])

    @staticmethod
    def kernels() -> list[str]:
        """The series of Linux that an x86 guest can boot, the newest first."""
        found = (installation.guests() / "amd64").glob("kernel-*/boot/vmlinuz-*")
        series = {it.parents[1].name.removeprefix("kernel-") for it in found}
        return sorted(series, key=lambda it: [*map(int, re.findall(r"\d+", it))], reverse=True)

    @property
    def release(self) -> str:
        return Kernel(self.kernel).release

    def check_binaries(self) -> None:
        if not (installation.binaries(self.architecture) / "offpathd").is_file():
            raise OffpathError(f"offpathd is not built for {self.architecture}; {SETUP}")

    def _entries(self) -> Iterator[cpio.Entry]:
        for name in ("busybox", "modules"):
            yield name, cpio.FOLDER, b""
        yield "busybox/busybox", cpio.PROGRAM, (self.userland / "bin/busybox").read_bytes()
        yield "busybox/sh", cpio.LINK, b"busybox"
        yield "init", cpio.PROGRAM, files(__package__).joinpath("init.sh").read_bytes()
        yield "launch", cpio.PROGRAM, files(__package__).joinpath("launch.sh").read_bytes()
        modules = Kernel(self.kernel).modules([*MODULES, WINDOW_BUS[self.architecture]])
        for index, (name, code) in enumerate(modules.items()):
            yield f"modules/{index:02}-{name}.ko", cpio.FILE, code

    def initramfs(self) -> bytes:
        """The rest of the userland is mounted over 9p."""
        return b"".join(cpio.newc(self._entries()))
