"""`stack/python/src/rdma.rs`, as ctypes sees it."""

import ctypes
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from offpath.function import native


class RdmaError(Exception):
    """A transfer has failed, or RDMA cannot be had."""


def check(why: bytes | None) -> None:
    if why is not None:
        raise RdmaError(why.decode())


class Kind(IntEnum):
    READ = 0
    WRITE = 1
    SEND = 2
    RECEIVE = 3


class Region(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("length", c_size_t), ("lkey", c_uint32), ("rkey", c_uint32))


class Pair(ctypes.Structure):
    _fields_ = (("id", c_size_t), ("number", c_uint32), ("peer", c_char_p), ("remote", Region))


class Work(ctypes.Structure):
    _fields_ = (
        ("id", c_uint64),
        ("kind", c_uint32),
        ("address", c_uint64),
        ("length", c_uint32),
        ("key", c_uint32),
        ("remote_address", c_uint64),
        ("remote_key", c_uint32),
    )


class Done(ctypes.Structure):
    _fields_ = (("id", c_uint64), ("length", c_uint32), ("failure", c_char_p))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "rdma_open": (c_char_p, c_char_p, c_bool, POINTER(c_void_p)),
    "rdma_fd": (c_int, c_void_p),
    "rdma_acknowledge": (None, c_void_p),
    "rdma_take": (c_char_p, c_void_p, c_size_t, POINTER(c_void_p)),
    "rdma_shortage": (c_char_p, c_void_p),
    "rdma_assign": (None, c_void_p, c_uint32),
    "rdma_release": (None, c_void_p),
    "rdma_is_relayed": (c_bool, c_void_p),
    "rdma_region": (c_int, c_void_p, POINTER(Region)),
    "rdma_register": (c_char_p, c_void_p, c_size_t, POINTER(Region), POINTER(c_int)),
    "rdma_pair": (c_bool, c_void_p, c_size_t, POINTER(Pair)),
    "rdma_post": (c_char_p, c_void_p, c_size_t, POINTER(Work)),
    "rdma_wait": (c_char_p, c_void_p, c_size_t, c_uint64, POINTER(Done)),
    "store_open": (c_char_p, c_char_p, ctypes.c_uint16, c_size_t, POINTER(c_void_p)),
    "store_address": (c_char_p, c_void_p),
    "store_memory": (c_int, c_void_p),
    "store_close": (None, c_void_p),
}


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(native.PATH)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"offpath_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded
