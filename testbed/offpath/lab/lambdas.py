"""The lambdas of `examples/lambda` on a runtime, and load that checks every reply."""

import json
import random
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.lab import load
from offpath.lab.worker import Worker, interface_to
from offpath.targets import Local, Target, Unsupported

RUNTIME, COMPILER = "offpath-lambda", "offpath-lambda-build"
NEEDS = [RUNTIME, COMPILER, load.PROGRAM, "clang", "dpdk-testpmd"]
#: On a DPDK port. No kernel has this address, which is one of those reserved for documentation.
STATION = "192.0.2.1:7000"
#: Ethernet, IPv4, UDP and the header of a call.
HEADERS = 74
#: A web lambda's ID is its number, so these are above any of those.
IDS = {"kv_get": 10_001, "kv_set": 10_002, "grey": 10_003}
#: A DPDK port does not put IP fragments together.
MTU = 1500
PAGES = 3
_TAG = "QQQQ"
#: Takes a folder, and prints the library if it has built one. DOCA keeps its DPDK under /opt.
_BUILD_SHIM = """\
export PKG_CONFIG_PATH="$(echo /opt/mellanox/dpdk/lib/*/pkgconfig)"
test -d /usr/share/offpath/dpdk && command -v make cc >/dev/null || exit 0
pkg-config --exists libdpdk 2>/dev/null || exit 0
make --silent -C /usr/share/offpath/dpdk OUT="$0" CFLAGS='-O3 -w' && echo "$0/liboffpath_dpdk.so"
"""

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


def build(*arguments: object) -> bytes:
    """A program, made on this machine. `arguments` are the compiler's, but for its output."""
    with tempfile.TemporaryDirectory() as folder, Local(Path(folder)) as here:
        here.run([COMPILER, "-o", (program := f"{folder}/it.wasm"), *map(str, arguments)])
        return Path(program).read_bytes()


def source(name: str) -> Path:
    return installation.root() / "examples/lambda" / f"{name}.c"


def _build(target: Target, name: str) -> str:
    return target.put(f"{name}.wasm", build(source(name)))


def _function(program: str, id_: int, **settings: Any) -> dict[str, Any]:
    return {"lambda": program, "match": {"id": id_}, **settings}


def web(target: Target, lambdas: int = 1, **settings: Any) -> Functions:
    """Each is a program of its own, with its own pages."""
    functions, code = {}, build(source("web"), "-D", f"LAMBDA_TAG={_TAG}")
    for number in range(lambdas):
        program = target.put(f"web{number}.wasm", code.replace(_TAG.encode(), b"%04d" % number))
        functions[f"web{number}"] = _function(program, number, **settings)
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
    return f"memif:{target.own_folder}/{name}.sock"


def command(
    target: Target, name: str, functions: Functions, port: str, listen: str = ""
) -> list[str]:
    manifest = target.write(f"{name}.toml", apps.as_toml({"functions": functions}))
    listen = listen or ("127.0.0.1:0" if port == "udp" else STATION)
    return [RUNTIME, "serve", manifest, f"--port={port}", f"--listen={listen}"]


@contextmanager
def runtime(
    target: Target,
    name: str,
    functions: Functions,
    port: str,
    prefix: Sequence[str] = (),
    *,
    listen: str = "",
    cores: int = 1,
) -> Iterator[Server]:
    """On a DPDK port it polls, so it should not be up while another series has its turn."""
    serve = [*command(target, name, functions, port, listen), f"--cores={cores}"]
    pid = target.start(name, [*prefix, *serve])
    try:
        ready = json.loads(target.await_output(name, r'(\{.*"ready".*)\n'))
        yield Server(ready["listen"], port, [pid])
    finally:
        target.stop(name)


def with_dpdk(machine: Target) -> list[str]:
    """A prefix for our programs. A machine that can builds their library for its own DPDK."""
    if isinstance(machine, Local):
        return []
    built = machine.run(["sh", "-c", _BUILD_SHIM, f"{machine.own_folder}/lib"]).strip()
    return ["env", f"OFFPATH_DPDK_LIBRARY={built}"] if built else []


def data_port(worker: Worker) -> str:
    """That of its DPU, as DPDK names it."""
    interface = interface_to(worker.dpu, worker.host)
    if (mtu := int(worker.dpu.run(["cat", f"/sys/class/net/{interface}/mtu"]))) < MTU:
        raise Unsupported(f"lambdas need an MTU of {MTU} on the DPU's {interface}, not {mtu}")
    if worker.model == "virtual":
        return f"af_packet:{interface}"
    device = worker.dpu.run(["readlink", "-e", f"/sys/class/net/{interface}/device"])
    return f"mlx5:{Path(device.strip()).name}"
