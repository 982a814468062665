"""A client of the KRCore-style baseline, `offpath-shared-qp serve`. It needs no RDMA library.

with SharedQueue("/run/shared.sock") as queue:
    queue.region[:5] = b"hello"
    queue.write(0, 5, remote_offset=64)
"""

import json
import mmap
import os
import socket
import struct

from offpath.base.errors import OffpathError, UsageError

#: As in the broker's `protocol.rs`.
_REQUEST = struct.Struct("<IIIQ")
_READ, _WRITE, _SEND = range(3)
_LONGEST_ANSWER = 256


class SharedQueue:
    """It can be used as soon as it is made. Each operation returns once it has completed."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        """`address` is the broker's `--socket`."""
        name = os.fspath(address)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            self._socket.connect("\0" + name[1:] if name.startswith("@") else name)
            text, fds, _, _ = socket.recv_fds(self._socket, _LONGEST_ANSWER, 1)
        except OSError as error:
            self._socket.close()
            cure = "start one with `offpath-shared-qp serve`"
            raise OffpathError(f"there is no broker at {name} ({error}); {cure}") from error
        if not fds:
            self._socket.close()
            raise OffpathError(json.loads(text)["refused"] if text else "the broker has gone")
        welcome = json.loads(text)["welcome"]
        #: The NIC reads and writes it in place.
        self.region = mmap.mmap(fds[0], welcome["region_bytes"])
        #: The size of the peer's memory.
        self.remote_bytes: int = welcome["remote_bytes"]
        os.close(fds[0])

    def __enter__(self) -> "SharedQueue":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.close()
        self.region.close()

    def _run(self, kind: int, length: int, offset: int, other: int) -> None:
        try:
            self._socket.send(_REQUEST.pack(kind, length, offset, other), socket.MSG_NOSIGNAL)
            answer = self._socket.recv(_LONGEST_ANSWER)
        except struct.error:
            raise UsageError("offsets and lengths are whole numbers within the memory") from None
        except ConnectionError:
            answer = b""
        if not answer:
            raise OffpathError("the broker has gone")
        if answer != b"ok":
            raise UsageError(answer.decode())

    def read(self, offset: int, length: int, remote_offset: int = 0) -> None:
        self._run(_READ, length, offset, remote_offset)

    def write(self, offset: int, length: int, remote_offset: int = 0) -> None:
        self._run(_WRITE, length, offset, remote_offset)

    def send(self, offset: int, length: int, echo_offset: int | None = None) -> None:
        """The peer's echo lands at `echo_offset` in the region, by default on the message."""
        self._run(_SEND, length, offset, offset if echo_offset is None else echo_offset)
