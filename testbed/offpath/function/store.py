"""A peer for handlers: memory that they read and write, and an echo for their sends.

`python3 -m offpath.function.store` runs one. It serves callers that have its OFFPATH_STORE_KEY.
"""

import argparse
import ctypes
import mmap
import signal
import sys

from offpath.function.rdma_abi import RdmaError, check, library

PORT = 7471
SIZE = 1 << 20
LARGEST = 1 << 40


class Store:
    """It serves on a thread of its own until it is closed. Port 0 is any that is free."""

    def __init__(self, port: int = PORT, size: int = SIZE, device: str | None = None) -> None:
        if not 0 <= port <= 0xFFFF:
            raise ValueError(f"a port is 0 to 65535, not {port}")
        if not 0 < size <= LARGEST:
            raise ValueError(f"a store has 1 to {LARGEST} bytes, not {size}")
        self._pointer, name = ctypes.c_void_p(), device.encode() if device else None
        check(library().offpath_store_open(name, port, size, self._pointer))
        #: `IP:PORT`, for `rdma.peers`.
        self.address: str = library().offpath_store_address(self._pointer).decode()
        #: What handlers read and write.
        self.buffer = memoryview(mmap.mmap(library().offpath_store_memory(self._pointer), size))

    def close(self) -> None:
        pointer, self._pointer = self._pointer, ctypes.c_void_p()
        if pointer:
            library().offpath_store_close(pointer)

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def main() -> None:
    parser = argparse.ArgumentParser("python3 -m offpath.function.store", description=__doc__)
    parser.add_argument("--port", type=int, default=PORT, help="0 is any (default: %(default)s)")
    parser.add_argument("--size", type=int, default=SIZE, help="in bytes (default: %(default)s)")
    parser.add_argument("--device", help="the RDMA device (default: the first that is up)")
    options, endings = parser.parse_args(), {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, endings)
    try:
        with Store(options.port, options.size, options.device) as store:
            print(f"listening on {store.address}", flush=True)
            signal.sigwait(endings)
    except ValueError as error:
        parser.error(str(error))
    except RdmaError as error:
        sys.exit(f"offpath: {error}")


if __name__ == "__main__":
    main()
