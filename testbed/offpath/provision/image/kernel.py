"""A kernel as Debian's packages lay it out."""

import gzip
import lzma
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from offpath.base.errors import UsageError
from offpath.provision.image import tools

#: Debian 12's default, 6.1, has no devdax on arm64, and its Landlock cannot stop signals.
SERIES = "6.12"


def _unpacked(file: Path) -> bytes:
    data = file.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data)
    if data.startswith(b"\xfd7zXZ"):
        return lzma.decompress(data)
    return tools.run("zstd", "-dc", stdin=data) if data.startswith(b"\x28\xb5\x2f\xfd") else data


@dataclass(frozen=True)
class Kernel:
    #: boot/vmlinuz-RELEASE in some root.
    file: Path

    @classmethod
    def only_in(cls, root: Path) -> "Kernel":
        found = list(root.glob("boot/vmlinuz-*"))
        if len(found) != 1:
            raise UsageError(f"the packages hold {len(found)} kernels; give --kernel exactly one")
        kernel = cls(found[0])
        if not (kernel.folder / "kernel").is_dir() or not kernel._config_file.is_file():
            raise UsageError(
                f"Linux {kernel.release} came without its modules or its configuration;"
                " repeat --kernel for each of its packages"
            )
        return kernel

    @property
    def release(self) -> str:
        return self.file.name.removeprefix("vmlinuz-")

    @property
    def folder(self) -> Path:
        return self.file.parents[1] / "lib/modules" / self.release

    @property
    def _config_file(self) -> Path:
        return self.file.with_name(f"config-{self.release}")

    @cached_property
    def config(self) -> dict[str, str]:
        """The options that are set, without their prefix."""
        return dict(re.findall(r"^CONFIG_(\w+)=(.*)", self._config_file.read_text(), re.MULTILINE))

    def image(self) -> bytes:
        """As UEFI can start it. Ubuntu's for arm64 is wrapped in gzip."""
        return _unpacked(self.file)

    def modules(self, names: Iterable[str]) -> dict[str, bytes]:
        """Each after those that it needs. One that is built in, or missing, is passed over."""
        paths = {it.name.split(".")[0].replace("-", "_"): it for it in self.folder.rglob("*.ko*")}
        ordered: dict[str, bytes] = {}

        def add(name: str) -> None:
            if name in ordered or name not in paths:
                return
            code = _unpacked(paths[name])
            for needed in re.findall(rb"\0depends=([\w,-]+)\0", code):
                for other in needed.decode().replace("-", "_").split(","):
                    add(other)
            ordered[name] = code

        for name in names:
            add(name)
        return ordered
