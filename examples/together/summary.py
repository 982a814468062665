"""Another tenant's function. It is loaded once, and a replica is forked when requests come."""

import statistics

from offpath.function import Function, Request, Response

TEXT = {"Content-Type": "text/plain"}


def summarise(request: Request) -> Response:
    try:
        median = statistics.median(map(float, request.http().body.split()))
    except ValueError:
        return Response("post some numbers, with spaces between them\n", status=400, headers=TEXT)
    return Response(f"median {median:g}\n", headers=TEXT)


Function().serve(summarise)
