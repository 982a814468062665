"""Runs a WSGI application (PEP 3333), each request on one of several threads."""

import asyncio
import io
import sys
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes

from offpath.function.asgi import Runner
from offpath.function.runtime import Function
from offpath.function.streams import Exchange

T = TypeVar("T")
THREADS = 32


class _Cycle(io.RawIOBase):
    """One request, as its thread sees it. It is also that request's body."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._loop = exchange, asyncio.get_running_loop()
        self._unread = memoryview(exchange.http.body)
        self._status, self._lines, self._length, self._has_begun = 500, b"", "", False

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def readable(self) -> bool:
        return True

    def readinto(self, into: Any) -> int:
        if not self._unread and self._exchange.has_more_body:
            self._unread = memoryview(self._wait(self._exchange.read()))
        count = min(len(into), len(self._unread))
        into[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def _environ(self) -> dict[str, Any]:
        http, environ = self._exchange.http, dict[str, Any]()
        # A name with `_` could pass for one with `-` that the gateway has checked.
        for name, value in (it for it in self._exchange.headers() if "_" not in it[0]):
            key = name.upper().replace("-", "_")
            key = key if key in {"CONTENT_TYPE", "CONTENT_LENGTH"} else f"HTTP_{key}"
            between = "; " if name == "cookie" else ","
            environ[key] = f"{environ[key]}{between}{value}" if key in environ else value
        return environ | {
            "REQUEST_METHOD": http.method,
            "SCRIPT_NAME": "",
            "PATH_INFO": unquote_to_bytes(http.path).decode("latin-1"),
            "QUERY_STRING": http.query.encode().decode("latin-1"),
            "SERVER_NAME": "localhost",
            "SERVER_PORT": "80",
            "SERVER_PROTOCOL": "HTTP/1.1",
            "REMOTE_ADDR": environ.get("HTTP_X_FORWARDED_FOR", "").rpartition(",")[2],
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "http",
            "wsgi.input": io.BufferedReader(self),
            "wsgi.input_terminated": True,
            "wsgi.errors": sys.stderr,
            "wsgi.multithread": True,
            "wsgi.multiprocess": True,
            "wsgi.run_once": False,
        }

    def _start_response(
        self, status: str, headers: Sequence[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        if exc_info and self._has_begun:
            raise exc_info[1].with_traceback(exc_info[2])
        lines = [f"{name}: {value}" for name, value in headers]
        if any("\r" in it or "\n" in it for it in lines):
            raise ValueError("a header has a line break")
        self._status, self._lines = (
            int(status[:3]),
            "".join(f"{it}\r\n" for it in lines).encode("latin-1"),
        )
        self._length = next((it for name, it in headers if name.lower() == "content-length"), "")
        return self._write

    def _write(self, data: bytes) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._wait(self._exchange.begin(self._status, self._lines))
        self._wait(self._exchange.write(data, is_last=False))

    def run(self, application: Any) -> bytes:
        """Returns the body, if that has come in one piece."""
        parts = application(self._environ(), self._start_response)
        try:
            if isinstance(parts, list) and not self._has_begun:
                return b"".join(parts)
            for part in filter(None, parts):
                if not self._has_begun and self._length == str(len(part)):
                    return bytes(part)
                self._write(part)
            return b""
        finally:
            if hasattr(parts, "close"):
                parts.close()

    async def finish(self, body: bytes) -> None:
        if self._has_begun:
            await self._exchange.write(body, is_last=True)
        else:
            await self._exchange.respond(self._status, self._lines, body)


def start(application: Any) -> Runner:
    threads = ThreadPoolExecutor(THREADS)

    async def run(exchange: Exchange, _: Function) -> None:
        cycle = _Cycle(exchange)
        await cycle.finish(await asyncio.wrap_future(threads.submit(cycle.run, application)))

    return run
