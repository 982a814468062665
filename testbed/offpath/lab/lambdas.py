"""The lambdas of `examples/lambda` on a runtime, and load that checks every reply."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.lab import load
from offpath.targets import Target

RUNTIME, COMPILER = "offpath-lambda", "offpath-lambda-build"
NEEDS = [RUNTIME, COMPILER, load.PROGRAM, "clang", "dpdk-testpmd"]
#: On a DPDK port. No kernel has this address, which is one of those reserved for documentation.
STATION = "192.0.2.1:7000"
#: Ethernet, IPv4, UDP and the header of a call.
HEADERS = 74
#: A web lambda's ID is its number, so these are above any of those.
IDS = {"kv_get": 10_001, "kv_set": 10_002, "grey": 10_003}
PAGES = 3
_TAG = "QQQQ"

Functions = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Call:
    id: int
    #: Where an HTTP service has the same function.
    path: str
    request: bytes
    reply: bytes


def web_calls(lambdas: int = 1) -> list[Call]:
    """Every page of that many web servers, which take turns."""
    text = b"Hello from page %d of lambda %04d.\n"
    return [
        Call(number, f"/web/{number:04}", b"%d" % page, text % (page, number))
        for page in range(PAGES)
        for number in range(lambdas)
    ]


def kv_calls(values: Mapping[bytes, bytes]) -> list[Call]:
    """A SET and then a GET of each key."""
    return [
        call
        for key, value in values.items()
        for call in (
            Call(IDS["kv_set"], "/kv_set", b"%s %s" % (key, value), b"stored\n"),
            Call(IDS["kv_get"], "/kv_get", key, value),
        )
    ]


def grey_call(pixels: int, seed: int) -> Call:
    image = random.Random(seed).randbytes(4 * pixels)
    colours = zip(image[::4], image[1::4], image[2::4], strict=True)
    shades = bytes((77 * red + 150 * green + 29 * blue + 128) >> 8 for red, green, blue in colours)
    return Call(IDS["grey"], "/grey", image, shades)


def write_calls(target: Target, name: str, calls: Sequence[Call]) -> str:
    listed = [
        {"lambda": it.id, "path": it.path, "request": it.request.hex(), "reply": it.reply.hex()}
        for it in calls
    ]
    return target.write(f"{name}.json", json.dumps(listed))


def _build(target: Target, name: str, *options: str) -> str:
    program = target.write(f"{name}.wasm", "")
    source = installation.root() / "examples/lambda" / f"{name}.c"
    target.run([COMPILER, str(source), "-o", program, *options])
    return program


def _function(program: str, id_: int, **settings: Any) -> dict[str, Any]:
    return {"lambda": program, "match": {"id": id_}, **settings}


def web(target: Target, lambdas: int = 1, **settings: Any) -> Functions:
    """Each is a program of its own, with its own pages. The target must be this machine."""
    model = Path(_build(target, "web", "-D", f"LAMBDA_TAG={_TAG}"))
    functions, code = {}, model.read_bytes()
    for number in range(lambdas):
        program = model.with_stem(f"web{number}")
        program.write_bytes(code.replace(_TAG.encode(), b"%04d" % number))
        functions[program.stem] = _function(str(program), number, **settings)
    return functions


def kv(target: Target, memcached: str) -> Functions:
    return {
        name: _function(_build(target, name), IDS[name], services={"memcached": memcached})
        for name in ("kv_get", "kv_set")
    }


def grey(target: Target) -> Functions:
    return {"grey": _function(_build(target, "grey"), IDS["grey"])}


@dataclass(frozen=True)
class Report(load.Report):
    #: Of the latency, from the first to the 99th.
    percentiles_us: Sequence[float]
    #: All the right replies, also of the warm-up.
    checked: int
    retries: int
    #: On the client's monotonic clock.
    first_reply_ns: int | None

    @classmethod
    def read(cls, output: str) -> "Report":
        report = cls(**json.loads(output.rpartition("report: ")[2].partition("\n")[0]))
        if report.errors:
            raise OffpathError(f"{report.errors} calls failed, the first as: {report.first_error}")
        return report


@dataclass(frozen=True)
class Server:
    """A runtime, or an HTTP service with the same functions."""

    address: str
    #: `udp`, `http` or a DPDK port.
    port: str
    pids: Sequence[int] = ()

    def client(self, calls: str, **options: float) -> list[str]:
        """`options` are those of `offpath-load lambda-client`. A flag's value is `True`."""
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
            for name, value in options.items()
        ]
        return [load.PROGRAM, "lambda-client", self.address, calls, f"--port={self.port}", *flags]

    def load(
        self, target: Target, calls: str, prefix: Sequence[str] = (), **options: float
    ) -> Report:
        """Makes the calls in a file from `write_calls`. Any that fails or is wrong is an error."""
        return Report.read(target.run([*prefix, *self.client(calls, **options)]))


def memif(target: Target, name: str) -> str:
    return f"memif:{Path(target.write(f'{name}.toml', '')).with_suffix('.sock')}"


def command(target: Target, name: str, functions: Functions, port: str) -> list[str]:
    manifest = target.write(f"{name}.toml", apps.as_toml({"functions": functions}))
    listen = "127.0.0.1:0" if port == "udp" else STATION
    return [RUNTIME, "serve", manifest, f"--port={port}", f"--listen={listen}"]


@contextmanager
def runtime(
    target: Target, name: str, functions: Functions, port: str, prefix: Sequence[str] = ()
) -> Iterator[Server]:
    """On a DPDK port it polls, so it should not be up while another series has its turn."""
    pid = target.start(name, [*prefix, *command(target, name, functions, port)])
    try:
        ready = json.loads(target.await_output(name, r'(\{.*"ready".*)\n'))
        yield Server(ready["listen"], port, [pid])
    finally:
        target.stop(name)
