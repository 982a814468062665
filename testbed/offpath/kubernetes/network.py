"""A network namespace on this machine, in which this process can open sockets itself."""

import ctypes
import http.client
import os
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from ssl import SSLContext
from typing import TypeVar

from offpath.base.processes import TIME_LIMIT_S
from offpath.lab.namespaces import Namespace

T = TypeVar("T")

CLONE_NEWNET = 0x40000000


class Network(Namespace):
    def ip(self, *commands: str) -> None:
        self.run(["ip", "-batch", self.target.write("ip-batch", "\n".join(commands))])

    def inside(self, act: Callable[[], T]) -> T:
        """Calls `act` there. A socket stays where it was made."""

        def move_and_act() -> T:
            with Path(self.path).open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return act()

        # Only that thread moves.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(move_and_act).result()

    def connect(self, host: str, port: int) -> socket.socket:
        return self.inside(lambda: socket.create_connection((host, port), TIME_LIMIT_S))

    def accepts(self, host: str, port: int) -> bool:
        with suppress(OSError), self.connect(host, port):
            return True
        return False

    def request(
        self,
        address: tuple[str, int],
        method: str,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        tls: SSLContext | None = None,
    ) -> tuple[http.client.HTTPResponse, bytes]:
        with closing(http.client.HTTPConnection(*address)) as connection:
            plain = self.connect(*address)
            connection.sock = tls.wrap_socket(plain, server_hostname=address[0]) if tls else plain
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response, response.read()
