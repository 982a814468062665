"""Holds a lab's guests and cables, until it is told to end. It runs in the lab's folder."""

import signal
import socket
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine, host_and_port
from offpath.targets.vm import switch, windows
from offpath.targets.vm.hardware import Board, Nic
from offpath.targets.vm.lab import link, plan
from offpath.targets.vm.qemu import Qemu

#: A guest takes memory only as it uses it. Figure 16 has a dozen shops up at once.
SERVER_MIB, DPU_MIB = 6144, 2048
#: Emulated machines that share few cores are slow, and systemd must not give up on them.
PATIENCE = "systemd.default_timeout_start_sec=600"


@dataclass
class Guest:
    """It boots the kernel in `system`, and keeps nothing from an earlier boot."""

    machine: Machine
    board: Board
    system: Path
    qemu: Qemu | None = None

    def power_on(self) -> None:
        self.power_off()
        folder = Path(self.machine.name).absolute()
        (console := folder / "console").write_bytes(b"")
        own = (self.system / "cmdline").read_text().strip()
        command = [
            *self.board.command(folder),
            "-append",
            f"{own} {self.board.kernel_options} {PATIENCE}",
        ]
        command += ["-kernel", str(self.system / "kernel"), "-initrd", str(self.system / "initrd")]
        self.qemu = Qemu(self.machine.name, command, self.board.fds, console)
        if address := self.machine.table["address"]:
            self.qemu.forward(host_and_port(address, self.machine.table["ssh_port"]), 22)
            if "ingress" in self.machine.roles:
                self.qemu.forward(host_and_port(address, plan.GATEWAY_PORT), plan.GATEWAY_PORT)

    def power_off(self) -> None:
        if self.qemu:
            self.qemu.close()
        self.qemu = None


def _wire(inventory: Inventory, cleanup: ExitStack) -> dict[str, Guest]:
    macs = {name: f"52:54:00:01:00:{n:02x}" for n, name in enumerate(inventory.machines, start=1)}
    fabric, guests = cleanup.enter_context(closing(switch.Switch(macs.values()))), {}
    for dpu in inventory.with_role("dpu"):
        assert dpu.host
        cable = link.Link(Path(dpu.name, "refused-on-link"))
        shared = [
            windows.Window(it, windows.SECTION - windows.RESERVED) for it in range(plan.WINDOWS)
        ]
        ports = {
            it: Nic("fabric", macs[it.name], "", fabric.plug(macs[it.name]))
            for it in (dpu.host, dpu)
        }
        nics = [Nic("outside", "52:54:00:03:00:01", "", None), ports[dpu.host]]
        nics.append(Nic("link", "52:54:00:02:00:01", "", cable.host))
        server = Board(architecture="amd64", memory_mib=SERVER_MIB, nics=nics, windows=shared)
        nics = [ports[dpu], Nic("link", link.DPU_MAC, "", cable.dpu)]
        card = Board(architecture="arm64", memory_mib=DPU_MIB, nics=nics, windows=shared)
        guests[dpu.host.name] = Guest(dpu.host, server, Path("images/worker"))
        guests[dpu.name] = Guest(dpu, card, Path(dpu.name))
    return guests


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ExitStack() as cleanup, socket.socket(socket.AF_UNIX) as listener:
        guests = _wire(Inventory(Path(plan.INVENTORY)), cleanup)
        for guest in guests.values():
            cleanup.callback(guest.power_off)
            guest.power_on()
        Path(plan.SOCKET).unlink(missing_ok=True)
        listener.bind(plan.SOCKET)
        cleanup.callback(Path(plan.SOCKET).unlink)
        listener.listen()
        while True:
            with listener.accept()[0] as caller, caller.makefile("rw") as lines:
                order, _, name = lines.readline().strip().partition(" ")
                if order == "down":
                    return
                try:
                    if order == "boot":
                        guests[name].power_on()
                    for qemu in filter(None, (it.qemu for it in guests.values())):
                        qemu.check()
                except OffpathError as error:
                    lines.write(str(error))


if __name__ == "__main__":
    main()
