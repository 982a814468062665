"""One running QEMU, with a shell in the guest and QEMU's monitor, each on a private socket."""

import json
import re
import secrets
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.errors import OffpathError
from offpath.targets.vm.hardware import Hardware

#: Long enough for several guests to boot at once on one busy core.
PATIENCE_S = 240.0
LOG_TAIL = 2000


def tail(file: Path) -> str:
    return file.read_text(errors="replace")[-LOG_TAIL:].strip() if file.exists() else ""


class Guest:
    """It boots in the background. The first command waits for that."""

    def __init__(
        self, name: str, hardware: Hardware, folder: Path, initramfs: Path, console: Path
    ) -> None:
        self.name, self.hardware, self.folder, self._console = name, hardware, folder, console
        (folder / "jobs").mkdir(parents=True)
        (folder / "setup").write_text(hardware.setup(name), encoding="utf-8")
        command = hardware.command(folder, initramfs)
        self._shell, shell = socket.socketpair()
        self._monitor, monitor = socket.socketpair()
        self._replies = self._monitor.makefile("rb")
        self._shell_lock, self._monitor_lock = threading.Lock(), threading.Lock()
        command += ["-name", name, "-serial", "stdio", "-device", "virtio-serial-pci,max_ports=2"]
        command += ["-chardev", f"socket,id=shell,fd={shell.fileno()}"]
        command += ["-device", "virtserialport,chardev=shell"]
        command += ["-chardev", f"socket,id=monitor,fd={monitor.fileno()}"]
        command += ["-mon", "chardev=monitor,mode=control"]
        with shell, monitor, console.open("ab") as log:
            # It ends even if this process is killed outright, and Ctrl-C does not reach it.
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", "--", *command],
                env=installation.environment(),
                pass_fds=[*hardware.fds, shell.fileno(), monitor.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._monitor.settimeout(PATIENCE_S)
        self._is_greeted = False

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for it in (self._shell, self._replies, self._monitor):
            it.close()

    def _lost(self, how: str) -> OffpathError:
        return OffpathError(f"guest {self.name} {how}; its console said:\n{tail(self._console)}")

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self._lost("has stopped")

    def attempt(self, script: str, patience: float = PATIENCE_S) -> tuple[int, str]:
        """Runs a short shell script as root. Returns its exit status and its output."""
        begin, end = secrets.token_hex(8), secrets.token_hex(8)
        reply = re.compile(rf"{begin}\n(.*){end} (\d+)\n".encode(), re.DOTALL)
        heard, give_up = b"", time.monotonic() + patience
        if not self._shell_lock.acquire(timeout=patience):
            raise self._lost(f"did not answer in {patience:.0f} s")
        try:
            self._shell.settimeout(patience)
            self._shell.sendall(f"echo {begin}; ({script}\n) </dev/null; echo {end} $?\n".encode())
            while not (found := reply.search(heard)):
                self._shell.settimeout(max(give_up - time.monotonic(), 0.001))
                if not (more := self._shell.recv(1 << 16)):
                    raise ConnectionResetError
                heard += more
        except TimeoutError:
            raise self._lost(f"did not answer in {patience:.0f} s") from None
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

    def _exchange(self, command: str, arguments: dict[str, Any]) -> Any:
        self._monitor.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        for answer in map(json.loads, self._replies):
            if "error" in answer:
                raise OffpathError(f"QEMU refused {command}: {answer['error']['desc']}")
            if "return" in answer:
                return answer["return"]
        raise self._lost("has stopped")

    def monitor(self, command: str, arguments: dict[str, Any] | None = None) -> Any:
        """One QMP command."""
        self.check()
        with self._monitor_lock:
            if not self._is_greeted:
                self._exchange("qmp_capabilities", {})
                self._is_greeted = True
            return self._exchange(command, arguments or {})

    def set_link(self, nic: str, is_up: bool) -> None:
        """Pulls a cable, or plugs it back in."""
        self.monitor("set_link", {"name": nic, "up": is_up})

    def reset(self) -> None:
        """Reboots it without warning, as its reset line would."""
        self.monitor("system_reset")

    def forward(self, address: str, port: int) -> None:
        """Leads connections to `address` on this machine to a port of the guest."""
        line = f"hostfwd_add outside tcp:{address}-:{port}"
        if self.monitor("human-monitor-command", {"command-line": line}):
            raise OffpathError(f"cannot listen on {address} (choose another with --listen)")

    def stop_forwarding(self, address: str) -> None:
        line = f"hostfwd_remove outside tcp:{address}"
        self.monitor("human-monitor-command", {"command-line": line})
