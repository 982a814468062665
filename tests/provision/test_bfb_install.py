"""The scripts in dpu-images/bluefield, with a file for the eMMC and another for the rshim's log."""

import json
import os
import random
import shutil
import subprocess
from contextlib import closing

import pytest

from bfb_files import stand_in_base, stand_in_kernel
from harness import ROOT, offpath
from image_guests import TIME_LIMIT_S, VERBOSE, Machine
from offpath.provision.bfb import contents
from offpath.provision.bfb.installer import EMMC
from offpath.provision.bfb.pack import pack
from offpath.targets.vm.hardware import KERNEL_OPTIONS, qemu

pytestmark = pytest.mark.root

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
    dpu.program("systemctl", "#!/bin/sh\nexit 1\n")
    dpu.run("offpath-ready", check=True)
    assert dpu.log.read_text() == "Offpath image\nLinux up\nDPU is ready\n"
    dpu.log.unlink()
    assert b"lacks mlxbf-bootctl" in dpu.run("offpath-ready", check=True).stderr


def test_a_dpu_whose_switch_has_failed_does_not_say_that_it_is_ready(dpu):
    dpu.program(
        "systemctl", '#!/bin/sh\n[ "$*" = "is-failed --quiet offpath-switchdev.service" ]\n'
    )
    assert dpu.run("offpath-ready").returncode == 1
    assert "CRITICAL ERROR: no ports" in dpu.log.read_text()
    assert "ready" not in dpu.log.read_text()


def install_and_boot(image, folder):
    """On arm64 QEMU, with UEFI and a blank NVMe disk."""
    cmdline = f"{(image / 'cmdline').read_text().strip()} {KERNEL_OPTIONS} {VERBOSE}"
    parts = {name: image / name for name in ("kernel", "initrd")}
    base, bfb = stand_in_base(folder / "base"), folder / "install.bfb"
    pack(base=base, **parts, cmdline=cmdline, device="bf3", install="/dev/nvme0n1", out=bfb)
    with contents.opened(bfb) as packed:
        packed.extract(folder)
    (folder / "disk").touch()
    os.truncate(folder / "disk", 2 << 30)
    firmware = ROOT / "target/tools/root/usr/share/AAVMF"
    variables = shutil.copy(firmware / "AAVMF_VARS.fd", folder)
    board = [qemu("arm64"), "-nodefaults", "-display", "none", "-no-reboot", "-m", "3G"]
    board += ["-M", "virt", "-cpu", "cortex-a72", "-device", "nvme,drive=disk,serial=1"]
    board += ["-drive", f"if=pflash,format=raw,readonly=on,file={firmware}/AAVMF_CODE.fd"]
    board += ["-drive", f"if=pflash,format=raw,file={variables}"]
    board += ["-drive", f"if=none,id=disk,format=raw,cache=unsafe,file={folder}/disk"]
    stream = ["-kernel", folder / "kernel", "-initrd", folder / "initrd"]
    stream += ["-append", (folder / "cmdline").read_text()]

    with closing(Machine("installer", board + stream, [], folder / "installer.log")) as dpu:
        dpu.await_console("Starting offpath-install.service")
        assert dpu.process.wait(TIME_LIMIT_S) == 0
        assert "Installation finished" in dpu.console()
        assert "Starting offpath-ready.service" not in dpu.console()
    with closing(Machine("installed", board, [], folder / "installed.log")) as dpu:
        dpu.await_console("Finished offpath-ready.service")
        assert '"Offpath" from HD(1,GPT' in dpu.console()
        assert "Starting offpath-install.service" not in dpu.console()


@pytest.mark.guests
@pytest.mark.full
@pytest.mark.timeout(3 * TIME_LIMIT_S)
def test_the_dpu_image_installs_itself_and_uefi_boots_it_from_the_disk(tmp_path):
    done = offpath("image", "build", "virtual", "--out", tmp_path / "image")
    assert done.returncode == 0, done.stderr
    install_and_boot(tmp_path / "image", tmp_path)
