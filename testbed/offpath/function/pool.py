"""INIT's pool of connected queue pairs. `stack/rdma-start/qp-pool` keeps it, on threads."""

import ctypes

from offpath.function.rdma_abi import RdmaError, check, library


class Lease:
    """A region and a queue pair to each peer, for one request."""

    def __init__(self, pointer: int) -> None:
        self._pointer: int | None = pointer
        self.is_relayed: bool = library().offpath_rdma_is_relayed(pointer)

    @property
    def pointer(self) -> int:
        if self._pointer is None:
            raise RdmaError("this belongs to a request that has ended; use the new `context`")
        return self._pointer

    def assign(self, process: int) -> None:
        library().offpath_rdma_assign(self.pointer, process)

    def release(self) -> None:
        """Has INIT destroy it all, and make the next request's."""
        pointer, self._pointer = self.pointer, None
        library().offpath_rdma_release(pointer)


class Pool:
    def __init__(self, settings: str, *, forks: bool) -> None:
        """Returns at once. `settings` is a function's `rdma` table, as JSON."""
        self._pointer = ctypes.c_void_p()
        check(library().offpath_rdma_open(settings.encode(), forks, self._pointer))

    def fileno(self) -> int:
        """Readable, until `acknowledge`, once `take` may have something new."""
        return int(library().offpath_rdma_fd(self._pointer))

    def acknowledge(self) -> None:
        library().offpath_rdma_acknowledge(self._pointer)

    def take(self, waiting: int) -> Lease | None:
        """If none is free, the pool grows for the requests that are `waiting`."""
        lease = ctypes.c_void_p()
        check(library().offpath_rdma_take(self._pointer, waiting, lease))
        return Lease(lease.value) if lease.value else None

    def shortage(self) -> str:
        """Why `take` has nothing to give."""
        return str(library().offpath_rdma_shortage(self._pointer).decode())
