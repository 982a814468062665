"""The fabric's Ethernet switch. It runs in this process, because a kernel bridge needs root."""

import selectors
import socket
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

MAX_FRAME = 1 << 14
#: Frames held for a guest that is slow to take them. RoCE copes badly with loss, so it is ample.
QUEUE = 4096
#: Frames taken from one port before the next has its turn.
BURST = 32


def cable() -> tuple[socket.socket, socket.socket]:
    """Two ends that carry one frame in each datagram."""
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)


class _Port:
    def __init__(self) -> None:
        self.socket, self.plug = cable()
        self.socket.setblocking(False)
        self.waiting: deque[bytes] = deque()
        self.is_stalled = False


class Switch:
    def __init__(self, macs: Iterable[str]) -> None:
        self._ports = {bytes.fromhex(mac.replace(":", "")): _Port() for mac in macs}
        self._stop, self._stopper = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._stop, selectors.EVENT_READ)
        for port in self._ports.values():
            self._selector.register(port.socket, selectors.EVENT_READ, port)
        self._thread = threading.Thread(target=self._run, name="switch", daemon=True)
        self._thread.start()

    def plug(self, mac: str) -> socket.socket:
        """The guest's end of the cable to that address's port."""
        return self._ports[bytes.fromhex(mac.replace(":", ""))].plug

    def close(self) -> None:
        self._stopper.close()
        self._thread.join()
        self._selector.close()
        self._stop.close()
        for port in self._ports.values():
            port.socket.close()
            port.plug.close()

    def _run(self) -> None:
        while True:
            for key, events in self._selector.select():
                if key.data is None:
                    return
                if events & selectors.EVENT_WRITE:
                    self._drain(key.data)
                if events & selectors.EVENT_READ:
                    self._forward(key.data)

    def _forward(self, source: _Port) -> None:
        with suppress(BlockingIOError):
            for _ in range(BURST):
                frame = source.socket.recv(MAX_FRAME)
                known = self._ports.get(frame[:6])
                for port in [known] if known else self._ports.values():
                    if port is not source and len(port.waiting) < QUEUE:
                        port.waiting.append(frame)
                        if not port.is_stalled:
                            self._drain(port)

    def _drain(self, port: _Port) -> None:
        with suppress(BlockingIOError):
            while port.waiting:
                port.socket.send(port.waiting[0])
                port.waiting.popleft()
        if port.is_stalled != bool(port.waiting):
            port.is_stalled = bool(port.waiting)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if port.is_stalled else 0)
            self._selector.modify(port.socket, events, port)
