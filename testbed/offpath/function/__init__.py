"""The library for functions written in Python. It needs only the standard library.

    function = Function()

    async def handle(request):
        calls = [function.call(name, bytes(request.payload)) for name in ("stock", "price")]
        stock, price = await asyncio.gather(*calls)
        return bytes(stock) + bytes(price)

    function.serve(handle)

A `Function`, and all that comes from it, belongs to the thread that made it.
"""

from offpath.function.abi import CallError, Status
from offpath.function.buffer import Buffer
from offpath.function.http import HttpRequest, Response
from offpath.function.runtime import Call, Function, Request

__all__ = [
    "Buffer",
    "Call",
    "CallError",
    "Function",
    "HttpRequest",
    "Request",
    "Response",
    "Status",
]
