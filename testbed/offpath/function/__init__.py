"""The library for functions written in Python. It needs only the standard library.

    function = Function()

    async def handle(request):
        calls = [function.call(name, bytes(request.payload)) for name in ("stock", "price")]
        stock, price = await asyncio.gather(*calls)
        return bytes(stock) + bytes(price)

    function.serve(handle)

A `Function`, and all that comes from it, belongs to the thread that made it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from offpath.function.errors import CallError, Status
    from offpath.function.handlers import Context
    from offpath.function.http import HttpRequest, Response
    from offpath.function.native import Buffer, Request
    from offpath.function.rdma import RdmaError
    from offpath.function.runtime import Call, Function

__all__ = [
    "Buffer",
    "Call",
    "CallError",
    "Context",
    "Function",
    "HttpRequest",
    "RdmaError",
    "Request",
    "Response",
    "Status",
]

_MODULES = {
    "errors": ["CallError", "Status"],
    "native": ["Buffer", "Request"],
    "handlers": ["Context"],
    "http": ["HttpRequest", "Response"],
    "rdma": ["RdmaError"],
    "runtime": ["Call", "Function"],
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that INIT can begin to set RDMA up before anything else."""
    for module, names in _MODULES.items():
        if name == module or name in names:
            loaded = import_module(f"{__name__}.{module}")
            return loaded if name == module else getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
