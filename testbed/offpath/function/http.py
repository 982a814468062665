"""Requests that came through the gateway, and responses for it."""

from collections.abc import AsyncIterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from offpath.function.native import Buffer

if TYPE_CHECKING:
    from email.message import Message

Bytes = bytes | bytearray | memoryview | str


# Neither is frozen, as that is slow to make.
@dataclass(unsafe_hash=True)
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
        return payload._http()


@dataclass(unsafe_hash=True, slots=True)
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
