"""A user's `handler(event, context)`: finding it, calling it, and what comes of that."""

import json
import sys
import time
import traceback
from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import CoroutineType
from typing import Any, NamedTuple

from offpath.function.errors import Status
from offpath.function.http import HttpRequest, Response
from offpath.function.pool import Lease
from offpath.function.rdma import MemoryRegion, ProtectionDomain, QueuePair, RdmaError

#: What came through the gateway, or else the caller's payload.
Event = HttpRequest | bytes

_LONGEST_REASON = 500
_TEXT = [("Content-Type", "text/plain; charset=utf-8")]
_HTTP_STATUS = {Status.DEADLINE: 504, Status.EXHAUSTED: 503}


class Context:
    """What a handler is given besides its event."""

    def __init__(self, start: str, deadline: float, lease: Lease | None) -> None:
        #: `process`, `cold`, `warm` or `fork`, as in the manifest.
        self.start = start
        #: When the handler is stopped, on the clock of `time.monotonic`.
        self.deadline = deadline
        #: Whether INIT posts and polls for it, because the driver refuses a forked child.
        self.is_relayed = lease is not None and lease.is_relayed
        self._domain = ProtectionDomain(lease) if lease else None

    @property
    def time_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    @property
    def pd(self) -> ProtectionDomain:
        if self._domain is None:
            raise RdmaError(
                "this function has no queue pairs; give it `rdma.peers` in the manifest, and its "
                "tenant `direct_rdma = true`"
            )
        return self._domain

    @cached_property
    def mr(self) -> MemoryRegion:
        """32 KiB of zeros."""
        return self.pd._first_region()

    @cached_property
    def qps(self) -> list[QueuePair]:
        """One connected to each of `rdma.peers`, in their order."""
        return self.pd._pairs()


class Outcome(NamedTuple):
    """In types that `marshal` takes."""

    body: bytes
    headers: list[tuple[str, str]]
    #: Only if the handler chose one.
    http_status: int | None = None
    #: A `Status`, if it has failed. The body then says why.
    failure: int = 0


def _outcome_of(result: object) -> Outcome:
    if isinstance(result, Response):
        headers = result.headers.items() if isinstance(result.headers, Mapping) else result.headers
        if isinstance(result.body, Iterator | AsyncIterable):
            raise TypeError("a `handler` returns its body whole; use `asgi` or `wsgi` to stream")
        body = result.body.encode() if isinstance(result.body, str) else bytes(result.body)
        return Outcome(body, [(f"{name}", f"{it}") for name, it in headers], int(result.status))
    if result is None or isinstance(result, bytes | bytearray | memoryview):
        return Outcome(bytes(result or b""), [])
    if isinstance(result, str):
        return Outcome(result.encode(), _TEXT)
    body = json.dumps(result, allow_nan=False).encode()
    return Outcome(body, [("Content-Type", "application/json")])


def _describe(error: BaseException) -> str:
    """Logs its traceback, which is not for callers."""
    traceback.print_exception(error)
    return traceback.format_exception_only(error)[-1].strip()[:_LONGEST_REASON]


class Overdue(BaseException):
    """Raised inside a handler that runs in INIT, at its deadline."""


class Handler:
    def __init__(self, name: str) -> None:
        """Imports `module.function` from the working directory. If that fails, `fault` says why."""
        self.name = name
        self.fault: Outcome | None = None
        self._function: Callable[[Event, Context], Any]
        module, _, attribute = name.rpartition(".")
        if str(Path.cwd()) not in sys.path:
            sys.path.insert(0, str(Path.cwd()))
        try:
            found = getattr(import_module(module), attribute, None)
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                file = module.replace(".", "/")
                self.fault = self.failure(f"is missing: there is no {file}.py in its `directory`")
            else:
                self.fault = self.failure(f"cannot be imported: {_describe(error)}")
            return
        if callable(found):
            self._function = found
        else:
            self.fault = self.failure(f"is missing: {module} has no function `{attribute}`")

    def failure(self, what: str, status: Status = Status.FAILED) -> Outcome:
        body = f"the handler {self.name} {what}\n".encode(errors="replace")
        return Outcome(body, _TEXT, _HTTP_STATUS.get(status, 502), int(status))

    def overdue(self) -> Outcome:
        what = "was still running at its request's deadline, and was stopped"
        return self.failure(what, Status.DEADLINE)

    def call(self, event: Event, context: Context) -> Outcome:
        """Only `Overdue` escapes."""
        what = "raised"
        try:
            result = self._function(event, context)
            if isinstance(result, CoroutineType):
                import asyncio

                result = asyncio.run(result)
            what = "returned what cannot be sent:"
            return _outcome_of(result)
        except Overdue:
            raise
        except BaseException as error:
            return self.failure(f"{what} {_describe(error)}")
