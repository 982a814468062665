"""What the kernel starts: BusyBox, the drivers that lead to the root, and perhaps that root."""

import tempfile
from pathlib import Path

from offpath.base import cpio
from offpath.base.errors import UsageError
from offpath.provision.image import services, tools
from offpath.provision.image.kernel import Kernel
from offpath.provision.image.tree import Tree

#: The console of a BlueField comes first, so that a failure shows on its host.
FOR_RAM = ["virtio_console", "mlxbf_tmfifo", "brd", "squashfs", "overlay"]
FOR_A_DISK = [
    *["ext4", "crc32c_generic", "sd_mod", "nvme", "vmd", "ahci", "ata_piix"],
    *["megaraid_sas", "mpi3mr", "mpt3sas", "hpsa", "smartpqi", "aacraid"],
    *["xhci_pci", "ehci_pci", "usb_storage", "uas", "virtio_pci", "virtio_blk", "virtio_scsi"],
]


def _write(out: Path, tree: Tree, linux: Kernel, modules: list[str], *more: cpio.Entry) -> None:
    home = f"lib/modules/{linux.release}"
    entries = [(name, cpio.FOLDER, b"") for name in ("bin", "sbin", "lib", "lib/modules", home)]
    entries += [
        ("bin/busybox", cpio.PROGRAM, tree.find("bin/busybox").read_bytes()),
        ("bin/sh", cpio.LINK, b"busybox"),
        ("sbin/modprobe", cpio.LINK, b"/bin/busybox"),
        ("init", cpio.PROGRAM, (services.sources() / "init").read_bytes()),
    ]
    with tempfile.TemporaryDirectory(dir=tree.root.parent) as work:
        (folder := Path(work, home)).mkdir(parents=True)
        for name, code in linux.modules(modules).items():
            (folder / f"{name}.ko").write_bytes(code)
        tools.run("depmod", "--basedir", work, linux.release)
        for file in [
            *sorted(folder.glob("*.ko")),
            folder / "modules.dep",
            folder / "modules.alias",
        ]:
            entries.append((f"{home}/{file.name}", cpio.FILE, file.read_bytes()))
    with out.open("wb") as archive:
        archive.writelines(cpio.newc([*entries, *more]))


def for_a_disk(out: Path, tree: Tree, linux: Kernel) -> None:
    _write(out, tree, linux, FOR_A_DISK)


def with_the_system(out: Path, tree: Tree, linux: Kernel) -> None:
    """The system stays compressed in memory, which a DPU is short of."""
    for option, usable in [("BLK_DEV_RAM", "m"), ("SQUASHFS_ZSTD", "y"), ("OVERLAY_FS", "ym")]:
        if linux.config.get(option, "n") not in usable:
            raise UsageError(f"to run from RAM, Linux {linux.release} needs {option}={usable[0]}")
    packed = tree.root.with_name("root.squashfs")
    options = ["-all-root", "-no-xattrs", "-comp", "zstd", "-Xcompression-level", "3"]
    # The firmware has loaded the kernel already.
    tools.run("mksquashfs", tree.root, packed, *options, "-quiet", "-no-progress", "-e", linux.file)
    _write(out, tree, linux, FOR_RAM, (packed.name, cpio.FILE, packed.read_bytes()))
    packed.unlink()
