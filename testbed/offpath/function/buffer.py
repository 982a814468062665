"""Handles into the library, and the buffers among them."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from offpath.function.abi import CallError, Status, check, library

Bytes = bytes | bytearray | memoryview | str


class Home:
    """The thread that an attachment belongs to. The library is not safe from any other."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._chores: deque[Callable[[], None]] = deque()

    def enter(self) -> None:
        if threading.get_ident() != self._thread:
            raise RuntimeError("this belongs to another thread; make a Function in each thread")
        while self._chores:
            self._chores.popleft()()

    def run(self, chore: Callable[[], None]) -> None:
        """For finalisers, which the garbage collector may run on any thread."""
        if threading.get_ident() == self._thread:
            chore()
        else:
            self._chores.append(chore)


class Handle:
    """A pointer that is used up exactly once: by being passed on, or else by `dispose`."""

    def __init__(self, home: Home, pointer: int, dispose: Callable[[int], None], gone: str) -> None:
        self._home, self._dispose, self._gone = home, dispose, gone
        self._pointer: int | None = pointer

    def __bool__(self) -> bool:
        return self._pointer is not None

    def get(self) -> int:
        self._home.enter()
        if self._pointer is None:
            raise ValueError(self._gone)
        return self._pointer

    def take(self) -> int:
        pointer, self._pointer = self.get(), None
        return pointer

    def close(self) -> None:
        pointer, self._pointer, dispose = self._pointer, None, self._dispose
        if pointer is not None:
            self._home.run(lambda: dispose(pointer))

    __del__ = close


class Buffer:
    """A buffer of the tenant's pool. Sending it gives it away; dropping it frees it."""

    def __init__(self, home: Home, pointer: int) -> None:
        self.handle = Handle(home, pointer, library().offpath_free, "this buffer was sent or freed")
        self._views: list[memoryview] = []

    def __len__(self) -> int:
        return int(library().offpath_buffer_len(self.handle.get()))

    def __bytes__(self) -> bytes:
        return ctypes.string_at(library().offpath_buffer_data(self.handle.get()), len(self))

    @property
    def capacity(self) -> int:
        return int(library().offpath_buffer_capacity(self.handle.get()))

    def view(self) -> memoryview:
        """The bytes themselves, writable. Slices of it must not be used once the buffer is sent."""
        address = library().offpath_buffer_data(self.handle.get())
        array = (ctypes.c_ubyte * len(self)).from_address(address)
        array.owner = self.handle  # type: ignore[attr-defined]
        self._views.append(memoryview(array).cast("B"))
        return self._views[-1]

    def resize(self, length: int) -> None:
        """Sets the length without touching any byte."""
        if not 0 <= length <= self.capacity:
            raise CallError(Status.TOO_LARGE) if length > 0 else ValueError("a negative length")
        check(library().offpath_buffer_set_len(self.handle.get(), length))

    def append(self, data: Bytes) -> "Buffer":
        """Text is encoded as UTF-8."""
        raw = data.encode() if isinstance(data, str) else bytes(memoryview(data))
        check(library().offpath_buffer_append(self.handle.get(), raw, len(raw)))
        return self

    def _release_views(self) -> None:
        while self._views:
            with suppress(BufferError):
                self._views.pop().release()

    def give_up(self) -> int:
        """The pointer, for a library function that consumes it."""
        self._release_views()
        return self.handle.take()

    def free(self) -> None:
        self._release_views()
        self.handle.close()
