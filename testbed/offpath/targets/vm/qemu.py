"""One running QEMU, with its monitor on a private socket and its console in a file."""

import ctypes
import json
import os
import socket
import stat
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.processes import spawn, tail

#: Long enough for several guests to boot at once on one busy core.
TIME_LIMIT_S = 240.0
PANIC = b"Kernel panic - not syncing"
#: The system call's number, on every architecture.
_PIDFD_GETFD = 438


class Qemu:
    def __init__(
        self, name: str, command: Sequence[str], fds: Sequence[int], console: Path
    ) -> None:
        self.name, self._console = name, console
        self._monitor, monitor = socket.socketpair()
        self._replies = self._monitor.makefile("rb")
        self._monitor_lock = threading.Lock()
        command = [*command, "-name", name, "-serial", "stdio"]
        command += ["-chardev", f"socket,id=monitor,fd={monitor.fileno()}"]
        command += ["-mon", "chardev=monitor,mode=control"]
        with monitor, console.open("ab") as log:
            # An earlier guest may have had the same file.
            self._console_start = log.tell()
            # Ctrl-C does not reach it.
            self.process = spawn(
                command,
                "KILL",
                env=installation.environment(),
                pass_fds=[*fds, monitor.fileno()],
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._monitor.settimeout(TIME_LIMIT_S)
        self._is_greeted = False

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for it in (self._replies, self._monitor):
            it.close()

    def _lost(self, how: str) -> OffpathError:
        return OffpathError(f"guest {self.name} {how}; its console said:\n{tail(self._console)}")

    def _has_panicked(self) -> bool:
        return self._console.exists() and PANIC in self._console.read_bytes()[self._console_start :]

    def check(self) -> None:
        if self.process.poll() is not None:
            raise self._lost("has stopped")
        if self._has_panicked():
            raise self._lost("has had a kernel panic")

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
        self._lengthen_backlogs()

    def _lengthen_backlogs(self) -> None:
        """QEMU's is 1, so of clients that come together some wait for seconds or are reset.

        It has no option for that. A system that forbids all ptrace keeps QEMU's.
        """
        with os.fdopen(os.pidfd_open(self.process.pid), "rb") as process:
            for entry in Path(f"/proc/{self.process.pid}/fd").iterdir():
                fd = ctypes.CDLL(None).syscall(_PIDFD_GETFD, process.fileno(), int(entry.name), 0)
                if fd < 0:
                    continue
                if not stat.S_ISSOCK(os.fstat(fd).st_mode):
                    os.close(fd)
                    continue
                with socket.socket(fileno=fd) as copy:
                    if copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        copy.listen(socket.SOMAXCONN)

    def stop_forwarding(self, address: str) -> None:
        line = f"hostfwd_remove outside tcp:{address}"
        self.monitor("human-monitor-command", {"command-line": line})
