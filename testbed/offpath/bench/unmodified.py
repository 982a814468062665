"""Real servers and their clients, both under hetero-socket, beside the same on kernel TCP."""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.resources import files

from offpath.base.errors import OffpathError
from offpath.bench.result import Result
from offpath.lab import Lab, afresh, servers, sockets, wrk
from offpath.results.samples import Sample, Samples
from offpath.targets import Service, Target

MOST_REPEATS = 5


@dataclass(frozen=True)
class Shape:
    clients: int
    #: Whether each request has a connection of its own.
    reconnects: bool = False


SHAPES = {
    "1 connection": Shape(1),
    "32 connections": Shape(32),
    "256 connections": Shape(256),
    "a connection for each request": Shape(32, reconnects=True),
}

#: Runs for so many seconds, and gives the requests a second.
Load = Callable[[Shape, float], float]
#: Starts a server under that name, with its client's commands and its own behind the path's prefix.
Server = Callable[[Target, str, sockets.Kernel], Load]


def _number(pattern: str, output: str) -> float:
    if not (found := re.search(pattern, output)):
        raise OffpathError(f"the client gave no rate:\n{output}")
    return float(found[1])


def _asking(
    target: Target, name: str, path: sockets.Kernel, address: str, exchange: tuple[str, str]
) -> Load:
    """For servers whose own clients cannot take every shape.

    `exchange` is a request and the end of its reply.
    """
    source = files(__package__).joinpath("clients.c").read_text()
    client = [
        *path.prefix,
        sockets.compiled(target, f"{name}-clients", source),
        *address.split(":"),
    ]

    def load(shape: Shape, seconds: float) -> float:
        mode = "close" if shape.reconnects else "keep"
        return float(target.run([*client, str(shape.clients), str(seconds), mode, *exchange]))

    return load


def _nginx(target: Target, name: str, path: sockets.Kernel) -> Load:
    """It keeps its default of 1,000 requests a connection."""
    address = target.reserve_address()
    config = re.sub(r"keepalive_requests \d+;", "", servers.origin_config(name, address))
    target.start(name, [*path.prefix, *servers.nginx_command(target, name, config)], address)

    def load(shape: Shape, seconds: float) -> float:
        headers, service = (
            {"Connection": "close"} if shape.reconnects else {},
            Service(f"http://{address}", {}),
        )
        found = wrk.load(target, service, "/", shape.clients, seconds, headers, False, path.prefix)
        if found["errors"]:
            raise OffpathError(f"{found['errors']:.0f} requests to {name} failed")
        return found["rps"]

    return load


def _redis(target: Target, name: str, path: sockets.Kernel) -> Load:
    host, port = (address := target.reserve_address()).split(":")
    target.start(
        name, [*path.prefix, "redis-server", "--bind", host, "--port", port, "--save", ""], address
    )

    def rate(shape: Shape, requests: float) -> float:
        options = ["-c", shape.clients, "-k", int(not shape.reconnects), "-n", math.ceil(requests)]
        command = [
            "redis-benchmark",
            "-h",
            host,
            "-p",
            port,
            "-t",
            "get",
            "--csv",
            *map(str, options),
        ]
        return _number(r'"GET","([\d.]+)"', target.run([*path.prefix, *command]))

    # It takes a number of requests, and no time.
    return lambda shape, seconds: rate(shape, seconds * rate(shape, 200 * shape.clients + 2000))


def _memcached(target: Target, name: str, path: sockets.Kernel) -> Load:
    address = servers.memcached(target, name, prefix=path.prefix)
    _asking(target, name, sockets.Kernel(), address, ("set key 0 0 5\r\nvalue\r\n", "STORED\r\n"))(
        Shape(1), 0
    )
    return _asking(target, name, path, address, ("get key\r\n", "value\r\nEND\r\n"))


def _postgres(target: Target, name: str, path: sockets.Kernel) -> Load:
    """pgbench's select-only script, as prepared statements where connections last."""
    host, port = (address := target.reserve_address()).split(":")
    # PostgreSQL refuses to run as root.
    user = ["unshare", "--map-user=1"] * (os.geteuid() == 0)
    folder = f"{target.write(name, '')}.data"
    target.run(
        [*user, "initdb", "--no-sync", "--auth=trust", "--username=bench", "--no-locale", folder]
    )
    settings = {
        "listen_addresses": host,
        "port": port,
        "max_connections": 300,
        "fsync": "off",
        "unix_socket_directories": "",
    }
    options = [f"--{key}={value}" for key, value in settings.items()]
    target.start(name, [*path.prefix, *user, "postgres", "-D", folder, *options])
    target.await_output(name, "(ready to accept connections)")
    client = ["pgbench", f"postgresql://bench@{address}/postgres"]
    target.run([*client, "--initialize", "--quiet"])

    def load(shape: Shape, seconds: float) -> float:
        # The time that it takes to connect counts toward the limit, though not toward the rate.
        seconds += 0 if shape.reconnects else shape.clients // 64
        options = [
            "--select-only",
            "--no-vacuum",
            f"--client={shape.clients}",
            f"--time={math.ceil(seconds)}",
        ]
        options.append("--connect" if shape.reconnects else "--protocol=prepared")
        return _number(r"tps = ([\d.]+)", target.run([*path.prefix, *client, *options]))

    return load


def _node(target: Target, name: str, path: sockets.Kernel) -> Load:
    """The five HTTP functions of `heteropod/fig10`, which keep their connections to one another."""
    steps, directory = ["hear", "understand", "plan", "authorise", "actuate"], {}
    for step in steps:
        (host, http), (_, tcp) = (target.reserve_address().split(":") for _ in range(2))
        directory[step] = {"host": host, "http": http, "tcp": tcp, "socket": f"{name}-{step}.sock"}
    script = target.write(f"{name}.js", files("offpath.lab").joinpath("assistant.js").read_text())
    command = [*path.prefix, "node", script, target.write(f"{name}.json", json.dumps(directory))]
    addresses = {step: "{host}:{http}".format(**own) for step, own in directory.items()}
    for step, address in addresses.items():
        target.start(f"{name}-{step}", [*command, step], address)
    data = {"utterance": "Turn on the light in the kitchen"}
    body = json.dumps({"transport": "http", "steps": [[it, it] for it in steps], "data": data})
    request = f"POST / HTTP/1.1\r\nHost: {name}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    return _asking(target, name, path, addresses[steps[0]], (request, 'The light will start."}'))


def _benchmark(
    name: str, server: Server, warm_up: float = 0.25
) -> Callable[[Lab], Iterator[Result]]:
    """`warm_up` is in samples' lengths."""

    @afresh
    def measure(lab: Lab) -> Iterator[Sample]:
        target, seconds = lab.target, 2 * lab.parameters["seconds"]
        paths = {"kernel": sockets.Kernel(), "ours": sockets.Broker(target, "broker")}
        loads = {series: server(target, f"{name}-{series}", it) for series, it in paths.items()}
        for series, load in loads.items():
            with paths[series].carrying():
                load(SHAPES["1 connection"], seconds / 4)
                load(SHAPES["32 connections"], warm_up * seconds)
        for point in lab.sweep(shape=SHAPES, series=paths):
            yield point | {"rps": loads[point["series"]](SHAPES[point["shape"]], seconds)}

    def run(lab: Lab) -> Iterator[Result]:
        repeats = min(lab.parameters["repeats"], MOST_REPEATS)
        samples = Samples(measure(replace(lab, parameters={**lab.parameters, "repeats": repeats})))
        for shape in SHAPES:
            own = samples.where(shape=shape)
            ours, peer = (own.where(series=it).mean("rps").value for it in ("ours", "kernel"))
            comparison, ratio = (
                f"throughput against kernel loopback, {shape}",
                own.ratio("rps", "ours", "kernel"),
            )
            yield Result(
                name=name,
                comparison=comparison,
                unit="/s",
                ours=ours,
                peer=peer,
                result=ratio,
                at_least=0.9,
            )

    run.__name__ = name
    return run


BENCHMARKS = [
    _benchmark("nginx", _nginx),
    _benchmark("redis", _redis),
    _benchmark("memcached", _memcached),
    _benchmark("postgres", _postgres),
    # Node.js takes this long to compile its HTTP.
    _benchmark("node", _node, warm_up=3),
]
