"""What a handler finds in its `context`.

    mr, qp = context.mr, context.qps[0]
    mr.buffer[:5] = b"hello"
    qp.write(mr, 5, at=4096).wait()
    qp.read(mr, 5, offset=8, at=4096).wait()

All of it lasts for one request, and belongs to the thread that the handler was called on.
"""

import ctypes
import itertools
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from offpath.function.pool import Lease
from offpath.function.rdma_abi import Done, Kind, Pair, RdmaError, Region, Work, check, library

__all__ = ["MemoryRegion", "ProtectionDomain", "QueuePair", "RdmaError", "Remote", "Transfer"]

#: What RDMA can move in one request.
LARGEST_REGION = 1 << 31
#: Python runs signal handlers only between calls into the library, so none blocks for longer.
_SLICE_S = 0.1


class Remote(NamedTuple):
    """A peer's registered memory."""

    address: int
    length: int
    rkey: int


class MemoryRegion:
    """Registered memory. `buffer` is its bytes, which begin as zeros."""

    def __init__(self, lease: Lease, region: Region, memory: int) -> None:
        self._lease = lease
        self.buffer = memoryview(mmap.mmap(memory, region.length))
        #: With `rkey`, what a peer needs to read or write it.
        self.address: int = region.address
        self.length: int = region.length
        self.lkey: int = region.lkey
        self.rkey: int = region.rkey


class ProtectionDomain:
    def __init__(self, lease: Lease) -> None:
        self._lease, self._thread = lease, threading.get_ident()

    def _pointer(self) -> int:
        # The lease could otherwise end while another thread is inside the library.
        if threading.get_ident() != self._thread:
            raise RdmaError("use `context` only on the thread that runs the handler")
        return self._lease.pointer

    def _first_region(self) -> MemoryRegion:
        region = Region()
        memory = library().offpath_rdma_region(self._pointer(), region)
        return MemoryRegion(self._lease, region, memory)

    def _pairs(self) -> list["QueuePair"]:
        pairs: list[QueuePair] = []
        while library().offpath_rdma_pair(self._pointer(), len(pairs), pair := Pair()):
            pairs.append(QueuePair(self._lease, self._pointer, len(pairs), pair))
        return pairs

    def register(self, length: int) -> MemoryRegion:
        """A further region, until the request ends. This one is on the critical path."""
        if not 0 < length <= LARGEST_REGION:
            raise ValueError(f"a region has 1 to {LARGEST_REGION} bytes, not {length}")
        region, memory = Region(), ctypes.c_int()
        check(library().offpath_rdma_register(self._pointer(), length, region, memory))
        try:
            return MemoryRegion(self._lease, region, memory.value)
        finally:
            os.close(memory.value)


class Transfer:
    """One that is already under way."""

    def __init__(self, pair: "QueuePair", kind: Kind, length: int) -> None:
        self._pair, self._kind, self._length = pair, kind, length
        self._outcome: int | str | None = None

    def _end(self, done: Done) -> None:
        length = done.length if self._kind == Kind.RECEIVE else self._length
        self._outcome = done.failure.decode() if done.failure else length

    def wait(self, timeout: float | None = None) -> int:
        """The number of bytes moved. Raises `RdmaError`, or `TimeoutError` if it has not ended."""
        give_up = float("inf") if timeout is None else time.monotonic() + timeout
        while self._outcome is None:
            left = max(give_up - time.monotonic(), 0)
            if not self._pair._step(min(left, _SLICE_S)) and left == 0:
                raise TimeoutError(f"a {self._kind.name} with {self._pair.peer} has not ended")
        if isinstance(self._outcome, str):
            raise RdmaError(f"a {self._kind.name} with {self._pair.peer} failed: {self._outcome}")
        return self._outcome


def _check_range(start: int, length: int, room: int, what: str) -> None:
    if start < 0 or length < 0 or start + length > room:
        raise ValueError(f"{length} bytes at {start} do not lie within the {room} of {what}")


class QueuePair:
    """A reliable connection. Each method moves `length` bytes, at `offset` in the region `mr`."""

    def __init__(self, lease: Lease, pointer: Callable[[], int], index: int, pair: Pair) -> None:
        self._lease, self._pointer, self._index = lease, pointer, index
        self._ids = itertools.count(1)
        self._open: dict[int, Transfer] = {}
        #: Its row in INIT's QP table.
        self.id: int = pair.id
        self.qp_num: int = pair.number
        self.peer: str = pair.peer.decode()
        offer = Remote(pair.remote.address, pair.remote.length, pair.remote.rkey)
        #: The peer's memory, if the peer is a store.
        self.remote = offer if offer.length else None

    def read(
        self,
        mr: MemoryRegion,
        length: int,
        *,
        offset: int = 0,
        at: int = 0,
        remote: Remote | None = None,
    ) -> Transfer:
        """From `at` in `remote`, which is the store's memory unless it is given."""
        return self._post(Kind.READ, mr, length, offset, *self._locate(remote, at, length))

    def write(
        self,
        mr: MemoryRegion,
        length: int,
        *,
        offset: int = 0,
        at: int = 0,
        remote: Remote | None = None,
    ) -> Transfer:
        """To `at` in `remote`, which is the store's memory unless it is given."""
        return self._post(Kind.WRITE, mr, length, offset, *self._locate(remote, at, length))

    def send(self, mr: MemoryRegion, length: int, *, offset: int = 0) -> Transfer:
        return self._post(Kind.SEND, mr, length, offset)

    def receive(self, mr: MemoryRegion, length: int, *, offset: int = 0) -> Transfer:
        """Takes the peer's next send, of at most `length` bytes."""
        return self._post(Kind.RECEIVE, mr, length, offset)

    def _locate(self, remote: Remote | None, at: int, length: int) -> tuple[int, int]:
        if (remote := remote or self.remote) is None:
            raise RdmaError(f"{self.peer} is not a store, so name its memory with `remote=`")
        _check_range(at, length, remote.length, "the peer's memory")
        return remote.address + at, remote.rkey

    def _post(self, kind: Kind, mr: MemoryRegion, length: int, offset: int, *far: int) -> Transfer:
        if mr._lease is not self._lease:
            raise RdmaError("this region belongs to a request that has ended; use `context.mr`")
        _check_range(offset, length, mr.length, "the region")
        work = Work(next(self._ids), kind, mr.address + offset, length, mr.lkey, *far)
        check(library().offpath_rdma_post(self._pointer(), self._index, work))
        transfer = self._open[work.id] = Transfer(self, kind, length)
        return transfer

    def _step(self, seconds: float) -> bool:
        """Takes in one completion. Returns whether there was one."""
        done = Done()
        check(library().offpath_rdma_wait(self._pointer(), self._index, int(seconds * 1e6), done))
        if done.id:
            self._open.pop(done.id)._end(done)
        return bool(done.id)
