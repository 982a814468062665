"""Says hello. Given a function's name it asks that instead, and given a number it sleeps first."""

import sys
import time

from offpath.function import Function, Request, Response

HELLO, HEADERS = b"Hello, world!", {"Content-Type": "text/plain"}


def main(role: str, argument: str = "") -> None:
    function = Function()

    def hello(_: Request) -> Response:
        return Response(HELLO, headers=HEADERS)

    def slow(request: Request) -> Response:
        time.sleep(float(argument))
        return hello(request)

    async def first(_: Request) -> Response:
        return Response(await function.call(argument, b""), headers=HEADERS)

    async def middle(_: Request) -> object:
        return await function.call(argument, b"")

    roles = {"hello": hello, "slow": slow, "first": first, "middle": middle}
    function.serve(roles.get(role, lambda _: HELLO))  # type: ignore[arg-type]


if __name__ == "__main__":
    main(*sys.argv[1:])
