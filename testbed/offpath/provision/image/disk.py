"""A GPT disk that boots through UEFI, made with no loop device and no mount."""

import os
from pathlib import Path
from uuid import uuid4

from offpath.provision.image import initramfs, tools
from offpath.provision.image.kernel import Kernel
from offpath.provision.image.tree import Tree

MIB = 1 << 20
SECTOR = 512
ESP_AT_MIB, ESP_MIB = 1, 256
ROOT_AT_MIB = ESP_AT_MIB + ESP_MIB
#: On top of the files. At boot, the root grows to fill the disk.
SPARE_MIB = 512
LOADER = "usr/lib/systemd/boot/efi/systemd-bootx64.efi"
#: By this type, systemd-repart knows the root of an x86-64 system.
ROOT_TYPE = "4F68BCE3-E8CD-4DB1-96E7-FBCAF984B709"


def _fill_esp(disk: Path, tree: Tree, linux: Kernel, title: str, cmdline: str) -> None:
    esp = Tree(tree.root.with_name("esp"))
    esp.copy(tree.find(LOADER), "EFI/BOOT/BOOTX64.EFI")
    esp.copy(linux.file, "offpath/kernel")
    initramfs.for_a_disk(esp.find("offpath/initrd"), tree, linux)
    entry = f"title {title}\nlinux /offpath/kernel\ninitrd /offpath/initrd\noptions {cmdline}\n"
    esp.write("loader/entries/offpath.conf", entry)
    # mtools reads `@@` in a path as an offset, so it gets only the name.
    at = ["-i", f"{disk.name}@@{ESP_AT_MIB}M"]
    shape = ["-F", "-T", ESP_MIB * MIB // SECTOR, "-h", 64, "-s", 32, "-c", 1, "-v", "ESP"]
    tools.run("mformat", *at, *shape, "::", cwd=disk.parent)
    tools.run("mcopy", *at, "-s", *sorted(esp.root.iterdir()), "::", cwd=disk.parent)


def _give_to_root(device: str, paths: list[Path], folder: Path) -> None:
    """mke2fs copies each file's owner, who is the user that unpacked it."""
    names = [os.fsencode(path).replace(b'"', b'""') for path in paths]
    lines = [b'sif "/%s" %s 0\n' % (name, field) for name in names for field in (b"uid", b"gid")]
    tools.run("debugfs", "-w", "-f", "-", device, stdin=b"".join(lines), cwd=folder)


def write(disk: Path, tree: Tree, linux: Kernel, title: str, cmdline: str) -> None:
    uuid = uuid4()
    tree.write("etc/fstab", f"UUID={uuid} / ext4 errors=remount-ro,x-systemd.growfs 0 1\n")
    tree.write("etc/repart.d/50-root.conf", "[Partition]\nType=root\n")
    # The journal is kept if this is there.
    tree.find("var/log/journal").mkdir(exist_ok=True)
    files = {path.relative_to(tree.root): path.lstat() for path in tree.root.rglob("*")}
    root_mib = sum(it.st_size + 4096 for it in files.values()) * 11 // 10 // MIB + SPARE_MIB
    with disk.open("wb") as file:
        # The last MiB is for the GPT's second copy.
        file.truncate((ROOT_AT_MIB + root_mib + 1) * MIB)
    table = (
        f"label: gpt\n{ESP_AT_MIB}MiB,{ESP_MIB}MiB,U\n{ROOT_AT_MIB}MiB,{root_mib}MiB,{ROOT_TYPE}\n"
    )
    tools.run("sfdisk", "--quiet", "--no-tell-kernel", disk, stdin=table.encode())
    _fill_esp(disk, tree, linux, title, f"root=UUID={uuid} {cmdline}")
    offset = f"offset={ROOT_AT_MIB * MIB}"
    options = ["-t", "ext4", "-b", 4096, "-L", "offpath", "-U", uuid, "-E", f"{offset},nodiscard"]
    tools.run(
        "mke2fs", "-qF", *options, "-d", tree.root, disk.name, f"{root_mib}M", cwd=disk.parent
    )
    foreign = [path for path, it in files.items() if it.st_uid or it.st_gid]
    _give_to_root(f"{disk.name}?{offset}", foreign, disk.parent)
