"""The guests and their wiring: for each worker a host and a DPU, and one ingress."""

import itertools
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.targets.target import Place
from offpath.targets.vm import image, switch
from offpath.targets.vm.guest import Guest
from offpath.targets.vm.hardware import Board, Hardware, Nic, Share
from offpath.targets.vm.windows import MIB, Window

#: Where QEMU delivers the connections that it forwards.
OUTSIDE_ADDRESS = "10.0.2.15"
#: Below the ports that the guests' kernels hand out.
FIRST_PORT = 10000
#: For a guest's kernel and programs. It takes memory from this machine only as it uses it.
BASE_MEMORY_MIB = 1024


@dataclass(frozen=True)
class Shape:
    #: For each worker, the bytes that each of its windows must hold.
    windows: Sequence[Sequence[int]]
    #: On top of the base, for functions, the gateway's pools and the on-path engine's copies.
    extra_memory_mib: int
    #: What x86 guests see of this machine, besides the checkout.
    folders: Sequence[Path] = ()


def _number(place: Place | None) -> int:
    return 1 if place is None else 2 * place.node + (2 if place.side == "host" else 3)


def _mac(network: int, place: Place | None) -> str:
    return f"52:54:00:{network:02x}:00:{_number(place):02x}"


def fabric_address(place: Place | None) -> str:
    return f"10.1.0.{_number(place)}"


def link_address(place: Place) -> str:
    """On the cable between a host and its DPU."""
    return f"10.2.{place.node}.{1 if place.side == 'host' else 2}"


class Cluster:
    """A guest boots when it is first asked for, and then stays. The place `None` is the ingress."""

    def __init__(self, shape: Shape, logs: Path) -> None:
        self._shape, self.logs = shape, logs.resolve()
        self.logs.mkdir(parents=True, exist_ok=True)
        self.workers = len(shape.windows)
        self._guests: dict[Place | None, Guest] = {}
        #: The series of Linux and the number of cores, where they are not the usual.
        self._fittings: dict[Place | None, tuple[str | None, int]] = {}
        self._boots = itertools.count()
        self._ports = itertools.count(FIRST_PORT)
        with ExitStack() as cleanup:
            private = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="offpath-vm-"))
            self._private = Path(private).resolve()
            #: Every guest sees this folder and `logs` at the same paths, and can write there.
            self.scratch = self._private / "scratch"
            self.scratch.mkdir()
            self.windows = [
                [cleanup.enter_context(closing(Window(*it))) for it in enumerate(rooms)]
                for rooms in shape.windows
            ]
            self._cables = [
                [cleanup.enter_context(end) for end in switch.cable()] for _ in shape.windows
            ]
            workers = [(Place(node), Place(node, "dpu")) for node in range(self.workers)]
            macs = [_mac(1, place) for place in [None, *itertools.chain(*workers)]]
            self._switch = cleanup.enter_context(closing(switch.Switch(macs)))
            self._cleanup = cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def new_port(self, count: int = 1) -> int:
        """The first of that many in a row."""
        return min(itertools.islice(self._ports, count))

    def check(self, place: Place) -> None:
        if not 0 <= place.node < self.workers:
            raise OffpathError(f"there is no worker {place.node}; use 0 to {self.workers - 1}")

    def _hardware(self, place: Place | None) -> Hardware:
        is_dpu = place is not None and place.side == "dpu"
        kernel, cores = self._fittings.get(place, (None, 1))
        system = image.Image.find("arm64" if is_dpu else "amd64", kernel)
        system.check_binaries()
        mac = _mac(1, place)
        nics = [Nic("fabric", mac, fabric_address(place), self._switch.plug(mac))]
        if place:
            cable = self._cables[place.node][is_dpu]
            nics.append(Nic("pcie", _mac(2, place), link_address(place), cable))
        folders = {installation.store() or installation.binaries(system.architecture)}
        shim = installation.binaries(system.architecture).with_name("lib")
        folders |= {shim} if shim.is_dir() else set()
        if not is_dpu:
            nics.append(Nic("outside", _mac(3, place), OUTSIDE_ADDRESS, None))
            folders |= {installation.root(), *self._shape.folders}
        outermost = [it for it in folders if folders.isdisjoint(it.parents)]
        writable = [Share(it, is_writable=True) for it in (self.scratch, self.logs)]
        board = Board(
            architecture=system.architecture,
            memory_mib=BASE_MEMORY_MIB + self._shape.extra_memory_mib,
            cores=cores,
            nics=nics,
            windows=self.windows[place.node] if place else (),
        )
        return Hardware(board=board, image=system, shares=[*map(Share, outermost), *writable])

    def guest(self, place: Place | None) -> Guest:
        """It may still be booting, so ask for all that are needed before using any."""
        if place not in self._guests:
            if place:
                self.check(place)
            name = f"{place.side}{place.node + 1}" if place else "ingress"
            hardware = self._hardware(place)
            initramfs = self._private / f"{hardware.image.release}.cpio"
            if not initramfs.exists():
                initramfs.write_bytes(hardware.image.initramfs())
            console = self.logs / f"console@{name}.log"
            folder = self._private / f"{name}-{next(self._boots)}"
            guest = Guest(name, hardware, folder, initramfs, console)
            self._guests[place] = self._cleanup.enter_context(closing(guest))
        return self._guests[place]

    def refit(self, place: Place, kernel: str | None = None, cores: int = 1) -> Guest:
        """Like `guest`, with that series of Linux. One that differs is ended, with all it runs."""
        self._fittings[place] = kernel, cores
        if old := self._guests.get(place):
            wanted = self._hardware(place)
            if (old.hardware.image, old.hardware.board.cores) != (wanted.image, cores):
                self._guests.pop(place).close()
        return self.guest(place)

    def take_window(self, node: int, tenant: str, room: int) -> Window:
        """The smallest free window that is large enough. Clear its `tenant` to give it back."""
        windows = self.windows[node]
        largest = max((window.room for window in windows), default=0)
        if room > largest:
            raise OffpathError(
                f"tenant {tenant}'s pool takes {-(-room // MIB)} MiB, but a window of the vm target"
                f" holds {largest // MIB} MiB; lower its `buffers` or `buffer_size`"
            )
        free = [window for window in windows if window.tenant is None and window.room >= room]
        if not free:
            raise OffpathError(
                f"worker {node + 1} has no window left for tenant {tenant}, as each pool takes one"
                f" of its {len(windows)}; stop another app, or use fewer tenants"
            )
        window = min(free, key=lambda window: window.room)
        window.tenant = tenant
        return window
