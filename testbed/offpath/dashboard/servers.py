"""Servers, and a folder for their files, none of which outlives this process however it ends."""

import http.client
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from offpath.base import processes
from offpath.base.errors import OffpathError

LOOPBACK = "127.0.0.1"
#: Grafana makes its database at each start.
TIME_LIMIT_S = 180.0
GRACE_S = 10.0


@dataclass(frozen=True)
class Server:
    name: str
    port: int
    command: Sequence[str]
    #: A path that answers 200 once it is ready.
    health: str
    environment: Mapping[str, str]

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    def is_ready(self) -> bool:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=2)) as connection:
                connection.request("GET", self.health)
                return connection.getresponse().status == http.HTTPStatus.OK
        except (OSError, http.client.HTTPException):
            return False


def _end(process: processes.Process) -> None:
    processes.end(process, GRACE_S)
    # Grafana's plugins are processes, which it leaves behind if it crashes.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Servers(ExitStack):
    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="offpath-servers-"))
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        # This process and the servers hold the pipe open, so the folder goes after the last.
        last_gone, self._alive = os.pipe()
        sweeper = subprocess.Popen(
            ["sh", "-c", 'trap "" HUP INT TERM; read -r _; rm -rf -- "$0"', self.folder],
            stdin=last_gone,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(last_gone)
        self.callback(sweeper.wait)
        self.callback(os.close, self._alive)
        return self

    def reserve(self, port: int, option: str) -> int:
        """`port` if it is free, or any free one for 0. `option` is how a user chooses another."""
        # Bound but not listening, it keeps the kernel from handing the port out, yet lets a
        # server that also sets SO_REUSEADDR take it.
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind((LOOPBACK, port))
        except OSError as error:
            cause = f"cannot listen on {LOOPBACK}:{port}: {error.strerror}"
            raise OffpathError(
                f"{cause}; choose another port with {option}, or 0 for any"
            ) from None
        return int(holder.getsockname()[1])

    def start(self, server: Server) -> None:
        """Returns once it is ready."""
        with (self.folder / f"{server.name}.log").open("wb") as log:
            self._running[server.name] = process = processes.spawn(
                server.command,
                env=server.environment,
                cwd=self.folder,
                stdout=log,
                stderr=log,
                pass_fds=[self._alive],
                process_group=0,
            )
        self.callback(_end, process)

        def is_ready() -> bool:
            self.check()
            return server.is_ready()

        logs = {"": self.folder / f"{server.name}.log"}
        processes.await_that(is_ready, (server.name, "answer"), logs, list, TIME_LIMIT_S)

    def check(self) -> None:
        for name, process in self._running.items():
            if process.poll() is not None:
                tail = processes.tail(self.folder / f"{name}.log")
                status = process.returncode
                raise OffpathError(f"{name} ended with status {status}; its last output:\n{tail}")
