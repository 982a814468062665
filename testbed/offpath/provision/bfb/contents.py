"""What a BFB holds, and what it would do to a card."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from offpath.base import replace
from offpath.base.errors import UsageError
from offpath.provision.bfb import devices, installer, stream
from offpath.provision.bfb.devices import DEVICES, Device
from offpath.provision.bfb.stream import Image, Span

_UPDATES = ("capsule", "nicfw", "dpu-gi", "cfg-gi", "upgrade-image")
_LATER_STAGES = {"bl31": "BL31", "bl33": "UEFI"}
_MAX_TEXT_BYTES = 1 << 16


class Contents:
    """A stream that has been checked. It reads from `file` for as long as it is used."""

    def __init__(self, file: BinaryIO) -> None:
        self.path = Path(file.name)
        self.images = stream.read(file)
        self.whole = Span.of(file)
        # Unlike later stages, BL2 serves only the card of its own version.
        versions = {image.version for image in self.images if image.name == "bl2"}
        self.has_firmware_for = [it for it in DEVICES if it.version in versions]
        descriptions = [self._text(it) for it in self.images if it.name == "boot-desc"]
        self.packed_for = next((it for it in DEVICES if it.description in descriptions), None)
        self.devices = [it for it in self.has_firmware_for if self.packed_for in (None, it)]
        self.updates = sorted({image.name for image in self.images if image.name in _UPDATES})
        arguments = [self._text(it) for it in self.images if it.name == "boot-args"]
        self.installs_on = next(filter(None, map(installer.target, arguments)), None)

    def image(self, name: str, device: Device | None = None) -> Image | None:
        """The one that the card takes; by default, the newest card that the file is for."""
        limit = (device or (self.devices or DEVICES)[-1]).version
        usable = [it for it in self.images if it.name == name and it.version <= limit]
        return max(usable, key=lambda image: image.version, default=None)

    def text(self, name: str) -> str | None:
        return self._text(image) if (image := self.image(name)) else None

    def base_fault(self, device: Device) -> str | None:
        """Why its firmware would not reach a kernel on that card."""
        if device not in self.has_firmware_for:
            return f"has no firmware for a {device.title}"
        missing = [what for name, what in _LATER_STAGES.items() if not self.image(name, device)]
        return f"lacks {' and '.join(missing)}, so it cannot start a kernel" if missing else None

    def fault(self, device: Device | None = None) -> str | None:
        """Why it would not boot."""
        if not self.devices:
            return "has no firmware for a BlueField-2 or BlueField-3; pack it on another base"
        if device and device not in self.devices:
            return (
                f"is for a {self.devices[0].title}, and the card is a {device.title}; "
                f"pack one with --device {device.name}"
            )
        if fault := self.base_fault(device or self.devices[-1]):
            return f"{fault}; pack it on NVIDIA's default.bfb"
        if not (kernel := self.image("image", device)):
            return "holds no kernel; give it to `offpath bfb pack` as --base"
        fault = devices.kernel_fault(kernel.parts[0])
        return fault and f"holds a kernel that {fault}"

    def summary(self) -> dict[str, Any]:
        loader = self.image("bl2")
        code = loader.parts[0].head(1 << 20) if loader else b""
        release = re.search(rb"\((?:release|debug)\):([!-~]+)", code)
        return {
            "size": self.whole.size,
            "devices": [device.name for device in self.devices],
            "firmware": release[1].decode() if release else None,
            "description": self.text("boot-desc"),
            "boot_path": self.text("boot-path"),
            "cmdline": self.text("boot-args"),
            "installs_on": self.installs_on,
            "updates": self.updates,
            "fault": self.fault(),
            "images": [
                {
                    "id": it.id,
                    "name": it.name,
                    "version": it.version,
                    "size": it.size,
                    "sha256": _sha256(it),
                }
                for it in self.images
            ],
        }

    def extract(self, folder: Path) -> None:
        """Writes the files `kernel`, `initrd` and `cmdline`, as the card would get them."""
        names = {"kernel": "image", "initrd": "initramfs", "cmdline": "boot-args"}
        found = {file: image for file, name in names.items() if (image := self.image(name))}
        if "kernel" not in found:
            raise UsageError(f"{self.path} holds no kernel, so there is nothing to extract")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from None
        for file, image in found.items():
            with replace.replacing(folder / file, [self.path]) as out:
                out.writelines(image.chunks())

    @staticmethod
    def _text(image: Image) -> str:
        return image.parts[0].head(_MAX_TEXT_BYTES).rstrip(b"\0").decode(errors="replace")


@contextmanager
def opened(path: Path) -> Iterator[Contents]:
    with stream.open_input(path) as file:
        yield Contents(file)


def _sha256(image: Image) -> str:
    digest = hashlib.sha256()
    for chunk in image.chunks():
        digest.update(chunk)
    return digest.hexdigest()
