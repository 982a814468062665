"""Python functions beside Python's fastest servers."""

import sys
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from offpath.bench.result import Result, beside
from offpath.bench.serving import throughput
from offpath.lab import Lab
from offpath.targets import Service, Target

CHAIN = "three on Granian"
OPTIONS = {
    "granian": ["--interface=asginl", "--loop=uvloop", "--no-ws", "--log-level=error"],
    "uvicorn": ["--lifespan=off", "--loop=uvloop", "--http=httptools", "--log-level=error"],
}


def _copy(target: Target, name: str) -> str:
    return target.write(name, files(__package__).joinpath(name).read_text())


def function(target: Target, *arguments: str) -> dict[str, Any]:
    """See `hello_function.py`."""
    return {"command": [sys.executable, _copy(target, "hello_function.py"), *arguments]}


def _ours(target: Target, **functions: dict[str, Any]) -> Service:
    routes = [{"path": "/", "function": next(iter(functions))}]
    return target.deploy("ours", {"functions": functions, "routes": routes})


def _server(target: Target, name: str, program: str, after: Service | None = None) -> Service:
    folder, address = _copy(target, "hello_asgi.py").rpartition("/")[0], target.reserve_address()
    host, _, port = address.rpartition(":")
    variables = [f"PYTHONPATH={folder}", f"NEXT={after.address if after else ''}"]
    serve = [program, *OPTIONS[program], f"--host={host}", f"--port={port}", "hello_asgi:app"]
    target.start(name, ["env", *variables, sys.executable, "-m", *serve], address)
    service = Service(f"http://{address}")
    # Granian listens before its worker has loaded.
    target.fetch(service.url)
    return service


def _hellos(lab: Lab) -> dict[str, Service]:
    peers = {it.capitalize(): _server(lab.target, it, it) for it in OPTIONS}
    return {"ours": _ours(lab.target, hello=function(lab.target, "hello")), **peers}


def _chains(lab: Lab) -> dict[str, Service]:
    target, chain = lab.target, None
    for hop in range(3):
        chain = _server(target, f"hop{hop}", "granian", chain)
    roles = {"first": ["middle"], "middle": ["last"], "last": []}
    ours = _ours(target, **{it: function(target, it, *callee) for it, callee in roles.items()})
    return {"ours": ours} | ({CHAIN: chain} if chain else {})


def python(lab: Lab) -> Iterator[Result]:
    many = throughput(lab, "/", _hellos)
    yield beside(many, "Granian", "python", at_least=0.9)
    yield beside(many, "Uvicorn", "python", at_least=1)
    one = throughput(lab, "/", _hellos, clients=1)
    yield beside(one, "Granian", "python", at_least=1.2, how=", at one connection")
    yield beside(throughput(lab, "/", _chains), CHAIN, "python", at_least=5, how=", as a chain")
