"""The cards, and what their firmware can start."""

from dataclasses import dataclass

from offpath.base.errors import UsageError
from offpath.provision.bfb.stream import Span


@dataclass(frozen=True)
class Device:
    name: str
    title: str
    # Of the images that are meant for it.
    version: int
    uart: int

    @property
    def cmdline(self) -> str:
        # The last console gets systemd's output, and hvc0 is the one that the host's rshim shows.
        return f"console=ttyAMA0 console=hvc0 earlycon=pl011,{self.uart:#010x} initrd=initramfs"

    @property
    def description(self) -> str:
        """The entry in UEFI's menu, and the only record of which card a file was packed for."""
        return f"Offpath for {self.title}"


DEVICES = (Device("bf2", "BlueField-2", 1, 0x01000000), Device("bf3", "BlueField-3", 2, 0x13010000))

_COMPRESSORS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_ARM64_PE = b"PE\0\0\x64\xaa"


def find(name: str) -> Device:
    for device in DEVICES:
        if name.lower().replace("-", "") in (device.name, device.title.lower().replace("-", "")):
            return device
    raise UsageError(f"there is no device '{name}'; use bf2 or bf3")


def kernel_fault(kernel: Span) -> str | None:
    """Why UEFI could not start this kernel, and the cure."""
    head = kernel.head(4096)
    for magic, tool in _COMPRESSORS.items():
        if head.startswith(magic):
            return (
                f"is compressed with {tool}, which a BlueField's UEFI cannot start; "
                f"unpack it with `{tool} -dc <KERNEL >Image` and pack that"
            )
    is_image = head[56:60] == b"ARM\x64"
    # A kernel that unpacks itself (CONFIG_EFI_ZBOOT) is an EFI program but no Image.
    is_arm64_program = head[int.from_bytes(head[60:64], "little") :].startswith(_ARM64_PE)
    if head.startswith(b"MZ") and (is_image or is_arm64_program):
        return None
    if is_image:
        return "has no EFI stub; build it with CONFIG_EFI=y"
    return "is not an arm64 Linux kernel; use the file arch/arm64/boot/Image of a build"
