"""Reads the shop's notice from a web server that knows nothing of Offpath, at $NOTICES."""

import os
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from offpath.function import Function, Request, Response

ADDRESS = os.environ.get("NOTICES") or "127.0.0.1:8081"
TEXT = {"Content-Type": "text/plain"}


def notice(request: Request) -> Response:
    try:
        with closing(HTTPConnection(ADDRESS, timeout=2)) as connection:
            connection.request("GET", "/")
            answer = connection.getresponse()
            return Response(answer.read(), status=answer.status, headers=TEXT)
    except (OSError, HTTPException) as error:
        cause = f"no web server answers at {ADDRESS} ({error}); set NOTICES to one's HOST:PORT\n"
        return Response(cause, status=502, headers=TEXT)


Function().serve(notice)
