"""The scripts in dpu-images/bluefield, with a file for the eMMC and another for the rshim's log."""

import json
import os
import random
import shlex
import subprocess

import pytest

from bfb_files import stand_in_base, stand_in_kernel
from harness import ROOT
from offpath.bfb import contents
from offpath.bfb.installer import EMMC
from offpath.bfb.pack import pack

SCRIPTS = ROOT / "dpu-images/bluefield"
OLD_SYSTEM = b"the old system".ljust(512)
# Stands in for UEFI's variables, which are this machine's own.
EFIBOOTMGR = r"""#!/bin/sh
[ $# = 0 ] || { printf '%s|' "$@"; echo; } >>"$(dirname "$0")/calls"
[ $# != 0 ] || printf 'Boot0001* Offpath\tHD(1)\nBoot0002* Offpath 2\nBoot000A* Offpath\n'
"""


class Dpu:
    """What Linux would have unpacked from a BFB that was packed with --install."""

    def __init__(self, root):
        self.root, self.disk, self.log = root, root / "emmc", root / "rsh_log"
        self.files = {"Image": stand_in_kernel(), "initramfs": random.Random(3).randbytes(70_001)}
        for name, data in self.files.items():
            (root / name).write_bytes(data)
        inputs = {"kernel": root / "Image", "initrd": root / "initramfs", "cmdline": 'a="b $c"'}
        base = stand_in_base(root / "base")
        pack(base=base, **inputs, device="bf2", install=EMMC, out=root / "bfb")
        with contents.opened(root / "bfb") as bfb:
            bfb.extract(root)
        self.run("cpio", "--extract", "--file", "initrd", check=True)
        self.folder = root / "offpath-install"
        assert (self.folder / "disk").read_text() == EMMC
        (self.folder / "disk").write_text(str(self.disk))
        self.disk.write_bytes(OLD_SYSTEM)
        os.truncate(self.disk, 128 << 20)
        self.log.touch()
        self.program("efibootmgr", EFIBOOTMGR)

    def program(self, name, text):
        (self.root / name).write_text(text)
        (self.root / name).chmod(0o755)

    def run(self, *command, check=False):
        path = f"{self.root}:{SCRIPTS}:{os.environ['PATH']}:/usr/sbin"
        env = {"PATH": path, "OFFPATH_BOOTCTL": self.root, "OFFPATH_DISK_SECONDS": "0"}
        return subprocess.run(command, cwd=self.root, env=env, capture_output=True, check=check)


@pytest.fixture
def dpu(tmp_path):
    return Dpu(tmp_path)


def test_the_image_goes_onto_the_disk_and_into_the_boot_menu(dpu):
    initrd, original = (dpu.root / "initrd").read_bytes(), dpu.files["initramfs"]
    assert initrd.endswith(original)
    assert (len(initrd) - len(original)) % 4 == 0, "Linux looks for an archive only there"
    dpu.run("offpath-install", dpu.folder, check=True)
    table = json.loads(dpu.run("sfdisk", "--json", dpu.disk).stdout)["partitiontable"]
    [partition] = table["partitions"]
    assert (table["label"], partition["type"]) == ("gpt", "C12A7328-F81F-11D2-BA4B-00A0C93EC93B")
    for name, data in dpu.files.items():
        at = f"{dpu.disk}@@{partition['start'] * 512}"
        assert dpu.run("mtype", "-i", at, f"::{name}").stdout == data
    assert (dpu.root / "calls").read_text().splitlines() == [
        "--quiet|--bootnum|0001|--delete-bootnum|",
        "--quiet|--bootnum|000A|--delete-bootnum|",
        f"--quiet|--create|--disk|{dpu.disk}|--part|1|--label|Offpath|--loader|\\Image|"
        '--unicode|--|a="b $c" initrd=initramfs|',
    ]
    assert dpu.log.read_text().endswith("Installation finished\nRebooting...\n")


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda dpu: os.truncate(dpu.disk, 32 << 20), "is smaller than 66 MiB"),
        (lambda dpu: (dpu.folder / "disk").write_text(f"{dpu.disk}2"), "there is no"),
        (lambda dpu: (dpu.folder / "initramfs").unlink(), "reading"),
        (lambda dpu: dpu.program("efibootmgr", "#!/bin/sh\nexit 2"), "UEFI's variables"),
    ],
)
def test_an_installation_that_cannot_work_erases_nothing(dpu, harm, cause):
    harm(dpu)
    assert dpu.run("offpath-install", dpu.folder).returncode
    assert dpu.log.read_text().startswith("ERR CRITICAL ERROR")
    assert cause in dpu.log.read_text()
    with dpu.disk.open("rb") as disk:
        assert disk.read(512) == OLD_SYSTEM


def test_a_disk_that_loses_data_gets_no_boot_entry(dpu):
    dpu.program("mcopy", "#!/bin/sh")
    assert dpu.run("offpath-install", dpu.folder).returncode
    assert "CRITICAL ERROR: reading back" in dpu.log.read_text()
    assert not (dpu.root / "calls").exists()


def test_the_ready_unit_logs_what_flash_waits_for(dpu):
    unit = (SCRIPTS / "offpath-ready.service").read_text()
    command = shlex.split(unit.partition("ExecStart=")[2].splitlines()[0])
    dpu.run(*command, check=True)
    assert dpu.log.read_text() == "Offpath image\nLinux up\nDPU is ready\n"
    dpu.log.unlink()
    assert b"lacks mlxbf-bootctl" in dpu.run(*command, check=True).stderr
