"""Python 3.10's stable ABI has no buffer protocol, so ctypes makes a buffer's views."""

import ctypes


def view(address: int, length: int, owner: object) -> memoryview:
    array = (ctypes.c_ubyte * length).from_address(address)
    array.owner = owner  # type: ignore[attr-defined]
    return memoryview(array).cast("B")
