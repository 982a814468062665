"""The chain behind the door: `order` asks `price`, which asks `tax`."""

import sys

from offpath.function import Function, Request, Response

CENTS = {"tea": 250, "coffee": 300, "cake": 420}
TAX_PERCENT = 20
TEXT = {"Content-Type": "text/plain"}

function = Function()


async def order(request: Request) -> Response:
    item, _, count = request.http().query.partition("=")
    if not item:
        return Response("We have tea, coffee and cake.\n", headers=TEXT)
    if not (cents := bytes(await function.call("price", f"{item} {count}"))):
        return Response(f"we have no {item}\n", status=404, headers=TEXT)
    return Response(f"{int(count)} {item}: {int(cents)} cents\n", headers=TEXT)


async def price(request: Request) -> bytes:
    """Nothing, for an item that is not sold."""
    item, count = bytes(request.payload).decode().split()
    return (
        bytes(await function.call("tax", str(CENTS[item] * int(count)))) if item in CENTS else b""
    )


async def tax(request: Request) -> str:
    return str(int(bytes(request.payload)) * (100 + TAX_PERCENT) // 100)


role = sys.argv[1]
function.serve(order if role == "order" else price if role == "price" else tax)
