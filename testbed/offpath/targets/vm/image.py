"""What a guest boots: the Debian packages that `ci/setup` has unpacked, and an initramfs."""

import lzma
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

from offpath import installation
from offpath.errors import OffpathError

Architecture = Literal["amd64", "arm64"]

SETUP = "run `ci/setup vm` in the checkout"
#: The x86 guests may have another. Debian's 6.1 for arm64 has no devdax.
SERIES = "6.12"
#: Those that a kernel has built in, or lacks, are passed over.
MODULES = [
    *["virtio_pci", "virtio_net", "virtio_console", "9pnet_virtio", "9p"],
    *["crc32_generic", "rdma_rxe", "rdma_ucm"],
    *["device_dax", "dax_pmem", "nd_pmem"],
]
WINDOW_BUS = {"amd64": "nfit", "arm64": "of_pmem"}


def folder() -> Path:
    return installation.root() / "target/vm"


def binaries(architecture: Architecture) -> Path:
    if architecture == "amd64":
        return installation.binaries()
    return installation.root() / "target/aarch64-unknown-linux-gnu/release"


@dataclass(frozen=True)
class Image:
    architecture: Architecture
    userland: Path
    kernel: Path

    @classmethod
    def find(cls, architecture: Architecture) -> "Image":
        series = (architecture == "amd64" and os.environ.get("OFFPATH_VM_KERNEL")) or SERIES
        home = folder() / architecture
        kernels = sorted(home.glob(f"kernel-{series}/boot/vmlinuz-*"))
        if not kernels or not (home / "root").is_dir():
            raise OffpathError(f"no {architecture} guest with Linux {series} is here; {SETUP}")
        return cls(architecture, home / "root", kernels[-1])

    @property
    def release(self) -> str:
        return self.kernel.name.removeprefix("vmlinuz-")

    def check_binaries(self) -> None:
        if not (binaries(self.architecture) / "offpathd").is_file():
            raise OffpathError(f"offpathd is not built for {self.architecture}; {SETUP}")

    def _modules(self) -> dict[str, bytes]:
        """Each after those that it depends on."""
        tree = self.kernel.parents[1] / "lib/modules" / self.release
        paths = {it.name.split(".")[0].replace("-", "_"): it for it in tree.rglob("*.ko*")}
        ordered: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in ordered or name not in paths:
                return
            code = paths[name].read_bytes()
            code = lzma.decompress(code) if paths[name].suffix == ".xz" else code
            for needed in re.findall(rb"\0depends=([\w,-]+)\0", code):
                for other in needed.decode().replace("-", "_").split(","):
                    add(other)
            ordered[name] = code

        for name in [*MODULES, WINDOW_BUS[self.architecture]]:
            add(name)
        return ordered

    def _entries(self) -> Iterator[tuple[str, int, bytes]]:
        program = stat.S_IFREG | 0o755
        for name in ("busybox", "modules"):
            yield name, stat.S_IFDIR | 0o755, b""
        yield "busybox/busybox", program, (self.userland / "bin/busybox").read_bytes()
        yield "busybox/sh", stat.S_IFLNK | 0o777, b"busybox"
        yield "init", program, files(__package__).joinpath("init.sh").read_bytes()
        yield "launch", program, files(__package__).joinpath("launch.sh").read_bytes()
        for index, (name, code) in enumerate(self._modules().items()):
            yield f"modules/{index:02}-{name}.ko", stat.S_IFREG | 0o644, code
        yield "TRAILER!!!", 0, b""

    def initramfs(self) -> bytes:
        """A cpio archive in the `newc` format. The rest of the userland is mounted over 9p."""
        archive = bytearray()
        for inode, (name, mode, data) in enumerate(self._entries(), 1):
            fields = [inode, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0]
            header = "070701" + "".join(f"{field:08x}" for field in fields) + name + "\0"
            for part in (header.encode(), data):
                archive += part
                archive += bytes(-len(archive) % 4)
        return bytes(archive)
