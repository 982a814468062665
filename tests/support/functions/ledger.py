"""Prints every run, so that a test can count them. `front` passes each body through `back`."""

import os
import sys

from offpath.function import Function, Response

function = Function()


def record(text):
    # One write, so that the line stays whole among those of other processes.
    os.write(1, b"ran %s %s\n" % (sys.argv[1].encode(), text.split()[0]))


async def front(request):
    body = request.http().body
    record(body)
    return Response(await function.call("back", body))


def back(request):
    body = bytes(request.payload)
    record(body)
    return body.upper()


function.serve(front if sys.argv[1] == "front" else back)
