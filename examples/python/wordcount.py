"""Counts the words of a text: `split` cuts it into pieces and fans them out to `count`."""

import asyncio
import sys

from offpath.function import Function, Request, Response

PIECES = 4

function = Function()


async def split(request: Request) -> Response:
    lines = request.http().body.splitlines(keepends=True)
    calls = [function.call("count", b" ".join(lines[start::PIECES])) for start in range(PIECES)]
    total = sum(int(bytes(reply)) for reply in await asyncio.gather(*calls))
    return Response(f"{total}\n", headers={"Content-Type": "text/plain"})


def count(request: Request) -> str:
    return str(len(bytes(request.payload).split()))


function.serve(split if sys.argv[1] == "split" else count)
