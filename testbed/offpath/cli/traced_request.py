"""The request that `offpath trace` sends."""

import http.client
import os
import secrets
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote, urlsplit

from offpath.base import ssh
from offpath.base.errors import OffpathError, UsageError

TIME_LIMIT_S = 60


@contextmanager
def _through(tunnel: Sequence[str]) -> Iterator[socket.socket]:
    ours, theirs = socket.socketpair()
    with theirs:
        end = theirs.fileno()
        process = subprocess.Popen(tunnel, stdin=end, stdout=end, stderr=subprocess.PIPE)
    try:
        with ours:
            ours.settimeout(TIME_LIMIT_S)
            yield ours
    finally:
        process.kill()
        complaint = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode == ssh.FAILED:
            raise OffpathError(f"cannot reach the gateway over SSH: {complaint}")


@contextmanager
def _connection(url: str, tunnel: Sequence[str] | None) -> Iterator[http.client.HTTPConnection]:
    """A cluster's gateway may be on a network that only the cluster's machines reach."""
    where = urlsplit(url)
    connection = http.client.HTTPConnection(where.netloc, timeout=TIME_LIMIT_S)
    with ExitStack() as cleanup:
        if tunnel:
            connection.sock = cleanup.enter_context(_through(tunnel))
        else:
            connection.connect()
        cleanup.callback(connection.close)
        if where.scheme == "https":
            # The app itself has said where it is, by an address that its certificate will not name.
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection.sock = context.wrap_socket(connection.sock)
        yield connection


def send(
    app: Mapping[str, Any], path: str, method: str | None, data: str | None, headers: Sequence[str]
) -> tuple[str, int | None, str]:
    """To the app with this status. Returns the trace's id, the client's time, and the response.

    The time is in nanoseconds, until the response began. It is None where an SSH login would count.
    """
    if not path.startswith("/"):
        raise UsageError(f"a path starts with /, and {path!r} does not")
    if wrong := [it for it in headers if ":" not in it]:
        raise UsageError(f"--header takes NAME: VALUE, not {wrong[0]!r}")
    given = {
        name.strip().lower(): it.strip() for name, _, it in (it.partition(":") for it in headers)
    }
    given.setdefault("traceparent", f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01")
    body = None if data is None else os.fsencode(data)
    method = (method or ("GET" if body is None else "POST")).upper()
    try:
        with _connection(app["url"], tunnel := app.get("tunnel")) as connection:
            began = time.monotonic_ns()
            connection.request(method, quote(path, safe="%/:=&?~#+!$,;'@()*[]"), body, given)
            response = connection.getresponse()
            took = None if tunnel else time.monotonic_ns() - began
            cause = response.read1(200).decode(errors="replace") if response.status >= 400 else ""
    except (ValueError, http.client.HTTPException) as error:
        raise UsageError(f"cannot send that request: {error}") from error
    return given["traceparent"][3:35], took, f"{response.status} {cause}".strip()
