"""A guest of the vm target, with a shell on a private socket."""

import re
import secrets
import socket
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.provision.image.kernel import Kernel
from offpath.targets.vm.hardware import Hardware
from offpath.targets.vm.qemu import TIME_LIMIT_S, Qemu


class Guest(Qemu):
    """It boots in the background. The first command waits for that."""

    def __init__(
        self, name: str, hardware: Hardware, folder: Path, initramfs: Path, console: Path
    ) -> None:
        self.hardware, self.folder = hardware, folder
        (folder / "jobs").mkdir(parents=True)
        (folder / "setup").write_text(hardware.setup(name), encoding="utf-8")
        command = hardware.command(folder, initramfs)
        self._shell, shell = socket.socketpair()
        self._shell_lock = threading.Lock()
        command += ["-device", "virtio-serial-pci,max_ports=2"]
        command += ["-chardev", f"socket,id=shell,fd={shell.fileno()}"]
        command += ["-device", "virtserialport,chardev=shell"]
        with shell:
            super().__init__(name, command, [*hardware.board.fds, shell.fileno()], console)

    def close(self) -> None:
        super().close()
        self._shell.close()

    def attempt(self, script: str, time_limit: float = TIME_LIMIT_S) -> tuple[int, str]:
        """Runs a short shell script as root. Returns its exit status and its output."""
        begin, end = secrets.token_hex(8), secrets.token_hex(8)
        reply = re.compile(rf"{begin}\n(.*){end} (\d+)\n".encode(), re.DOTALL)
        heard, give_up = b"", time.monotonic() + time_limit
        if not self._shell_lock.acquire(timeout=time_limit):
            raise self._lost(f"did not answer in {time_limit:.0f} s")
        try:
            self._shell.settimeout(time_limit)
            self._shell.sendall(f"echo {begin}; ({script}\n) </dev/null; echo {end} $?\n".encode())
            while not (found := reply.search(heard)):
                self._shell.settimeout(max(give_up - time.monotonic(), 0.001))
                if not (more := self._shell.recv(1 << 16)):
                    raise ConnectionResetError
                heard += more
        except TimeoutError:
            raise self._lost(f"did not answer in {time_limit:.0f} s") from None
        except OSError:
            raise self._lost("has stopped") from None
        finally:
            self._shell_lock.release()
        return int(found[2]), found[1].decode(errors="replace")

    def shell(self, script: str) -> str:
        """The output of a short shell script, which must succeed."""
        status, output = self.attempt(script)
        if status != 0:
            raise OffpathError(f"in guest {self.name}, `{script}` failed: {output.strip()}")
        return output

    def load_modules(self, names: Iterable[str]) -> None:
        """Until it reboots. A guest starts with only the modules that apps need."""
        lines = ["set -e"]
        for name, code in Kernel(self.hardware.image.kernel).modules(names).items():
            (self.folder / f"{name}.ko").write_bytes(code)
            lines.append(f"grep -q '^{name} ' /proc/modules || insmod /run/guest/{name}.ko")
        self.shell("\n".join(lines))
