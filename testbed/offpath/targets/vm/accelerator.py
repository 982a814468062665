"""Whether x86 guests run under KVM. In some nested VMs /dev/kvm opens but nothing boots."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from offpath import installation
from offpath.base.errors import UsageError
from offpath.targets.vm import image

VARIABLE = "OFFPATH_VM_ACCEL"
#: Under a KVM that works, the probe takes about a second.
PROBE_S = 5.0


def _boots_under_kvm() -> bool:
    """With no root file system, the kernel starts, panics and so ends QEMU."""
    command = ["setpriv", "--pdeathsig", "KILL", "--", "qemu-system-x86_64", "-accel", "kvm"]
    command += ["-cpu", "host", "-m", "512", "-nodefaults", "-display", "none", "-no-reboot"]
    command += ["-kernel", str(image.Image.find("amd64").kernel), "-serial", "stdio"]
    command += ["-append", "console=ttyS0 quiet panic=-1"]
    try:
        done = subprocess.run(
            command,
            env=installation.environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PROBE_S,
        )
    except subprocess.TimeoutExpired:
        return False
    return b"Unable to mount root" in done.stdout


def choose() -> str:
    """`kvm` or `tcg`. The probe's answer is kept until this machine reboots."""
    if chosen := os.environ.get(VARIABLE, "").lower():
        if chosen not in {"kvm", "tcg"}:
            raise UsageError(f"{VARIABLE} is {chosen!r}; set it to kvm or tcg, or unset it")
        return chosen
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return "tcg"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    cache = installation.build_root() / "target/vm/accelerator"
    with suppress(OSError, ValueError):
        probed_in, chosen = cache.read_text().split()
        if probed_in == boot:
            return chosen
    chosen = "kvm" if _boots_under_kvm() else "tcg"
    with suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(f"{boot} {chosen}\n")
    return chosen
