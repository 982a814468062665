"""A guest's virtual hardware: as QEMU's arguments, and as the script that sets it up inside."""

import shlex
import socket
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.installation import Architecture
from offpath.targets.vm import accelerator, devicetree
from offpath.targets.vm.image import SETUP, Image
from offpath.targets.vm.windows import MIB, Window

QEMU: dict[Architecture, str] = {"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}
DPU_CPU = "cortex-a72"
#: Where QEMU's `virt` board has its memory.
ARM_MEMORY_AT = 1 << 30
#: Room for RoCE's largest path MTU, 4,096 bytes, and its headers.
FABRIC_MTU = 4200
SYSTEM_FOLDERS = [
    *(Path("/", it) for it in ["dev", "etc/passwd", "proc", "run/guest", "sys"]),
    *(Path(top, it) for top in ["/", "/usr"] for it in ["bin", "lib", "lib64", "sbin", "share"]),
]
KERNEL_OPTIONS = "quiet mitigations=off cryptomgr.notests nowatchdog"
#: As containers come and go, these make Linux patch its allocators through a passing breakpoint.
#: QEMU 7.2 may keep that breakpoint if another core is translating the code, and Linux then panics.
NO_HOT_PATCHES = "cgroup_disable=cpuset cgroup.memory=nokmem,nosocket,nobpf"


@dataclass(frozen=True)
class Nic:
    #: Its name in the guest and in QEMU. The one named `fabric` gets a Soft-RoCE device.
    name: str
    mac: str
    address: str
    #: With none, it leads nowhere, and takes only connections that QEMU is told to forward.
    cable: socket.socket | None


@dataclass(frozen=True)
class Share:
    """A folder of this machine, which the guest sees at the same path."""

    path: Path
    #: If not, the guest caches it, and misses later changes.
    is_writable: bool = False


def can_share(folder: Path) -> bool:
    """Whether it can be mounted in a guest without hiding the guest's own system."""
    return not any(folder.is_relative_to(it) or it.is_relative_to(folder) for it in SYSTEM_FOLDERS)


def qemu(architecture: Architecture) -> str:
    if found := installation.which(QEMU[architecture]):
        return found
    raise OffpathError(f"{QEMU[architecture]} is not installed; {SETUP}")


def _export(tag: str, path: Path, is_writable: bool) -> list[str]:
    options = f"path={str(path).replace(',', ',,')},security_model=none,multidevs=remap"
    options += "" if is_writable else ",readonly=on"
    device = f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"
    return ["-fsdev", f"local,id={tag},{options}", "-device", device]


@dataclass(frozen=True, kw_only=True)
class Board:
    architecture: Architecture
    memory_mib: int
    cores: int = 1
    nics: Sequence[Nic]
    windows: Sequence[Window] = ()

    @property
    def fds(self) -> list[int]:
        """What QEMU must inherit."""
        cables = [nic.cable.fileno() for nic in self.nics if nic.cable]
        return [*cables, *(window.fd for window in self.windows)]

    def _backends(self) -> Iterator[str]:
        for index, window in enumerate(self.windows):
            file = f"mem-path=/proc/self/fd/{window.fd},size={window.size},align=2M,share=on"
            yield from ["-object", f"memory-backend-file,id=window{index},{file}"]

    def _x86(self) -> list[str]:
        """Each window is an NVDIMM."""
        accel = accelerator.choose()
        arguments = ["-M", "q35,nvdimm=on,sata=off,smbus=off", "-accel", accel]
        arguments += ["-cpu", "host" if accel == "kvm" else "Nehalem,+rdrand"]
        most = self.memory_mib + sum(window.size for window in self.windows) // MIB
        slots = f",slots={len(self.windows)},maxmem={most}M" if self.windows else ""
        arguments += ["-m", f"{self.memory_mib}M{slots}", *self._backends()]
        for index in range(len(self.windows)):
            arguments += ["-device", f"nvdimm,memdev=window{index}"]
        return arguments

    def _arm(self, tree: Path) -> list[str]:
        """Each window is a NUMA node that `mem=` hides and the device tree brings back."""
        sizes = [window.size for window in self.windows]
        board = ["-M", "virt,gic-version=3", "-accel", "tcg", "-cpu", DPU_CPU]
        board += ["-m", f"{self.memory_mib + sum(sizes) // MIB}M", *self._backends()]
        board += ["-object", f"memory-backend-ram,id=own,size={self.memory_mib}M"]
        for backend in ["own", *(f"window{index}" for index in range(len(sizes)))]:
            board += ["-numa", f"node,memdev={backend}"]
        dump = [*self._common(), *board, "-M", f"dumpdtb={str(tree).replace(',', ',,')}"]
        done = subprocess.run(dump, pass_fds=self.fds, capture_output=True, text=True)
        if done.returncode != 0:
            raise OffpathError(f"QEMU cannot make the DPU's board: {done.stderr.strip()}")
        starts = accumulate(sizes, initial=ARM_MEMORY_AT + self.memory_mib * MIB)
        regions = zip(starts, sizes, strict=False)
        tree.write_bytes(devicetree.with_pmem_regions(tree.read_bytes(), regions))
        return [*board, "-dtb", str(tree)]

    def _common(self) -> list[str]:
        bare = ["-nodefaults", "-no-user-config", "-display", "none"]
        return [qemu(self.architecture), *bare, "-smp", str(self.cores)]

    @property
    def kernel_options(self) -> str:
        """What Linux must be told about this board."""
        if self.architecture == "arm64":
            return f"console=ttyAMA0 mem={self.memory_mib}M numa=off {KERNEL_OPTIONS}"
        # On a busy machine an emulated kernel takes its timers for broken, and misjudges the TSC's
        # rate so badly that its clock runs several times too fast. The HPET's rate is known.
        emulated = f"tsc=unstable clocksource=hpet {NO_HOT_PATCHES if self.cores > 1 else ''}"
        options = "" if accelerator.choose() == "kvm" else emulated
        return f"console=ttyS0 no_timer_check {options} {KERNEL_OPTIONS}"

    def command(self, folder: Path) -> list[str]:
        """QEMU's command line, but for what it is to boot."""
        is_arm = self.architecture == "arm64"
        command = [*self._common(), *(self._arm(folder / "dtb") if is_arm else self._x86())]
        for nic in self.nics:
            backend = "user,restrict=on,ipv6=off"
            if nic.cable:
                backend = f"dgram,local.type=fd,local.str={nic.cable.fileno()}"
            device = f"virtio-net-pci,netdev={nic.name},mac={nic.mac},rx_queue_size=1024,romfile="
            command += ["-netdev", f"{backend},id={nic.name}", "-device", device]
        return command


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """A board that boots one of the vm target's own systems."""

    board: Board
    image: Image
    shares: Sequence[Share]

    def command(self, folder: Path, initramfs: Path) -> list[str]:
        """QEMU's command line. The guest sees `folder` as /run/guest."""
        command = [*self.board.command(folder), "-kernel", str(self.image.kernel)]
        command += ["-initrd", str(initramfs), "-append", self.board.kernel_options]
        command += _export("image", self.image.userland, False) + _export("guest", folder, True)
        for index, share in enumerate(self.shares):
            command += _export(f"share{index}", share.path, share.is_writable)
        return command

    def setup(self, hostname: str) -> str:
        """Calls the functions of `init.sh`."""
        lines = [["hostname", hostname]]
        # A folder goes before those inside it.
        for index, share in sorted(enumerate(self.shares), key=lambda it: it[1].path):
            options = "cache=none" if share.is_writable else "ro,cache=loose"
            lines.append(["share", f"share{index}", str(share.path), options])
        for index, nic in enumerate(self.board.nics):
            mtu = FABRIC_MTU if nic.name == "fabric" else 1500
            lines.append(["network", f"eth{index}", nic.name, f"{nic.address}/24", str(mtu)])
        lines.append(["rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "fabric"])
        if self.board.windows:
            lines.append(["name_windows", str(len(self.board.windows))])
        return "".join(f"{shlex.join(line)}\n" for line in lines)
