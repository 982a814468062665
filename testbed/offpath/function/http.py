"""Requests that came through the gateway, and responses for it."""

import ctypes
from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from offpath.function.abi import Status, Text, check, library
from offpath.function.buffer import Buffer, Bytes

if TYPE_CHECKING:
    from email.message import Message


@dataclass(frozen=True)
class HttpRequest:
    method: str
    #: Still percent-encoded, like `query`.
    path: str
    query: str
    header_lines: str
    body: bytes

    @cached_property
    def headers(self) -> "Message":
        """Looked up in any case; `get_all` gives a repeated header's values."""
        # It takes longer to import than all the rest of INIT.
        from email.parser import HeaderParser

        return HeaderParser().parsestr(self.header_lines)

    @staticmethod
    def parse(payload: Buffer) -> "HttpRequest":
        parts = (Text * 5)()
        if library().offpath_http_parse(payload.handle.get(), parts) != 0:
            raise ValueError("this request did not come from the gateway")
        method, path, query, headers, body = map(bytes, parts)
        text = headers.decode("latin-1")
        return HttpRequest(method.decode(), path.decode(), query.decode(), text, body)


@dataclass(frozen=True)
class Response:
    """What a handler returns for an HTTP request. The gateway adds the length and the date.

    Under `serve`, a body may be longer than a buffer, or an iterator that gives it piece by piece.
    """

    body: Buffer | Bytes | Iterator[Bytes] | AsyncIterable[Bytes] = b""
    status: int = 200
    headers: Mapping[str, str] | Sequence[tuple[str, str]] = ()

    def header_lines(self) -> bytes:
        pairs = self.headers.items() if isinstance(self.headers, Mapping) else self.headers
        lines = [f"{name}: {value}" for name, value in pairs]
        if any("\r" in it or "\n" in it for it in lines):
            raise ValueError(f"a header is not valid in {self.headers!r}")
        return "".join(f"{it}\r\n" for it in lines).encode()

    def seal(self, body: Buffer) -> Buffer:
        """Turns a buffer that holds the body into the response."""
        pairs = self.headers.items() if isinstance(self.headers, Mapping) else self.headers
        words = [word.encode() for name, value in pairs for word in (name, value)]
        if not 200 <= self.status <= 599:
            raise ValueError(f"{self.status} is not a final HTTP status")
        array = (ctypes.c_char_p * (len(words) + 1))(*words, None)
        outcome = Status.FAILED
        if not any(b"\0" in word for word in words):
            outcome = library().offpath_http_respond(body.handle.get(), self.status, array)
        if outcome == Status.FAILED:
            raise ValueError(f"a header is not valid in {self.headers!r}")
        check(outcome)
        return body
