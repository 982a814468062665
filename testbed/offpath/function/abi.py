"""`offpath.h`, as ctypes sees it."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint16, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

VERSION = 1
#: The number of the gateway as a caller, and the flags of an event.
GATEWAY, IS_PIECE, IS_TRACED = 0xFFFF, 1, 2


class Status(IntEnum):
    """Why a call failed. `docs/functions.md` says which are safe to retry."""

    DEADLINE = 1
    UNAVAILABLE = 2
    LOST = 3
    OVERLOADED = 4
    EXHAUSTED = 5
    TOO_LARGE = 6
    DENIED = 7
    FAILED = 8
    UNKNOWN_FUNCTION = 9
    DETACHED = 10
    DOWNSTREAM = 11


class CallError(Exception):
    """One that escapes a handler ends that handler's request with the same status."""

    def __init__(self, status: int, subject: str = "", culprit: int = GATEWAY) -> None:
        self.status, self._culprit = Status(status), culprit
        cause = library().offpath_strerror(status).decode()
        super().__init__(f"{subject}: {cause}" if subject else cause)


def check(status: int, subject: str = "") -> None:
    if status != 0:
        raise CallError(status, subject)


class Event(ctypes.Structure):
    _fields_ = (
        ("payload", c_void_p),
        ("responder", c_void_p),
        ("tag", c_uint64),
        ("status", ctypes.c_int32),
        ("time_left_ms", ctypes.c_uint32),
        ("caller", c_uint16),
        ("wants_reply", ctypes.c_uint8),
        ("flags", ctypes.c_uint8),
    )


class Text(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("len", c_size_t))

    def __bytes__(self) -> bytes:
        return ctypes.string_at(self.data, self.len)


_START = (c_void_p, c_void_p, c_uint16, c_void_p, c_int64)
#: The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "strerror": (c_char_p, c_int),
    "attach": (c_void_p, POINTER(c_char_p)),
    "decline_fork": (None, c_char_p),
    "prepare_forks": (c_char_p, c_int),
    "after_fork": (c_char_p,),
    "detach": (None, c_void_p),
    "resolve": (c_int, c_void_p, c_char_p, POINTER(c_uint16)),
    "name_of": (Text, c_void_p, c_uint16),
    "alloc": (c_int, c_void_p, POINTER(c_void_p)),
    "free": (None, c_void_p),
    "buffer_data": (c_void_p, c_void_p),
    "buffer_len": (c_size_t, c_void_p),
    "buffer_capacity": (c_size_t, c_void_p),
    "buffer_set_len": (c_int, c_void_p, c_size_t),
    "buffer_append": (c_int, c_void_p, c_char_p, c_size_t),
    "start_call": _START,
    "send": _START,
    "detach_call": (None, c_void_p, c_uint64),
    "recv": (c_int, c_void_p, POINTER(Event), c_int64),
    "reply": (None, c_void_p, c_void_p),
    "fail": (None, c_void_p, c_int),
    "fail_because_of": (None, c_void_p, c_int, c_uint16),
    "take_pieces": (c_uint16, c_void_p),
    "buffer_size": (c_size_t, c_void_p),
    "stay": (c_void_p, c_void_p),
    "take_mark": (c_uint64, c_void_p, c_void_p),
    "follow": (None, c_void_p, c_uint64),
    "fd": (c_int, c_void_p),
    "arm": (c_int64, c_void_p),
    "notify": (None, c_void_p),
    "http_parse": (c_int, c_void_p, POINTER(Text)),
    "http_respond": (c_int, c_void_p, c_uint16, POINTER(c_char_p)),
}


@cache
def library() -> ctypes.CDLL:
    # As Nix says, in a wheel, in a checkout, or else wherever the loader looks.
    package, profile = Path(__file__).resolve().parents[1], os.environ.get("OFFPATH_PROFILE")
    folders = [Path(it) for it in [os.environ.get("OFFPATH_BIN_DIR")] if it] or [
        package / "bundled/target/release",
        package.parent.parent / "target" / (profile or "release"),
    ]
    places = [it / name for it in folders for name in ("liboffpath.so", "../lib/liboffpath.so")]
    loaded = ctypes.CDLL(str(next(filter(lambda place: place.exists(), places), "liboffpath.so")))
    if (found := loaded.offpath_abi_version()) != VERSION:
        raise OSError(f"liboffpath has ABI version {found}, but this package needs {VERSION}")
    return declare(loaded, _SIGNATURES)


def declare(loaded: ctypes.CDLL, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    for name, (result, *arguments) in signatures.items():
        function = getattr(loaded, f"offpath_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded
