"""C functions beside the same on Nightcore (Jia and Witchel, ASPLOS 2021), which users build."""

import json
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from offpath import installation
from offpath.base.errors import UsageError
from offpath.base.processes import await_that
from offpath.bench.result import CLIENTS, Result, beside
from offpath.bench.serving import throughput
from offpath.lab import Lab
from offpath.targets import Service, Target

PEER, PATH, HELLO = "Nightcore", "/function/first", b"Hello, world!"
PROGRAMS = ["gateway", "engine", "launcher", "func_worker_v1"]
#: Each function with the one that it asks.
Chain = Mapping[str, str | None]
CHAINS: dict[str, Chain] = {
    "a hello": {"first": None},
    "a chain of three": {"first": "middle", "middle": "last", "last": None},
}
#: Of each function. Nightcore's own limiter chooses how many of them run at a time.
WORKERS = 8


def find(folder: Path | None) -> Path:
    """Where its programs are, given that or its checkout."""
    if folder is None:
        raise UsageError("the benchmark nightcore needs `--nightcore` with the path of a build")
    for programs in (folder / "bin/release", folder):
        if all((programs / it).is_file() for it in PROGRAMS):
            return programs.absolute()
    raise UsageError(f"neither {folder} nor its bin/release has Nightcore's {', '.join(PROGRAMS)}")


def _compile(target: Target, source: str, name: str, *options: str) -> str:
    product = f"{target.own_folder}/{name}"
    target.run(["cc", "-O2", "-o", product, str(Path(__file__).with_name(source)), *options])
    return product


def _ours(target: Target, chain: Chain) -> Service:
    library, headers = installation.binaries(), installation.root() / "stack/ffi/include"
    options = [f"-I{headers}", f"-L{library}", f"-Wl,-rpath,{library}", "-loffpath"]
    program = _compile(target, "hop.c", "hop", *options)
    functions = {it: {"command": [program, it, *filter(None, [chain[it]])]} for it in chain}
    routes = [{"path": PATH, "function": "first"}]
    return target.deploy("ours", {"functions": functions, "routes": routes})


def _theirs(target: Target, chain: Chain, programs: Path, ipc: str) -> Service:
    workers = {"minWorkers": WORKERS, "maxWorkers": WORKERS, "allowHttpGet": True}
    listed = [{"funcName": it, "funcId": number, **workers} for number, it in enumerate(chain, 1)]
    config = f"--func_config_file={target.write('functions.json', json.dumps(listed))}"
    http, engines, grpc = (target.reserve_address() for _ in range(3))
    host, ports = http.partition(":")[0], [it.partition(":")[2] for it in (http, engines, grpc)]
    flags = map("--{}_port={}".format, ("http", "engine_conn", "grpc"), ports)
    target.start("gateway", [f"{programs}/gateway", config, f"--listen_addr={host}", *flags], http)
    # Its engine empties this folder first.
    root = f"--root_path_for_ipc={ipc}/faas"
    engine = [config, root, "--node_id=0", f"--gateway_addr={host}", f"--gateway_port={ports[1]}"]
    target.start("engine", [f"{programs}/engine", *engine])
    target.await_output("engine", "(Listen on)")
    for number, (name, callee) in enumerate(chain.items(), 1):
        asks = [f'-DNEXT="{callee}"'] if callee else []
        code = _compile(target, "hop_nightcore.c", f"{name}.so", "-shared", "-fPIC", *asks)
        worker = f"--fprocess={shlex.join([f'{programs}/func_worker_v1', code])}"
        target.start(name, [f"{programs}/launcher", root, f"--func_id={number}", worker])
    return Service(f"http://{http}")


def _both(chain: Chain, programs: Path, ipc: str, lab: Lab) -> dict[str, Service]:
    target = lab.target
    services = {"ours": _ours(target, chain), PEER: _theirs(target, chain, programs, ipc)}
    for name, service in services.items():

        def says_hello(url: str = service.url + PATH) -> bool:
            return target.fetch(url).body == HELLO

        await_that(says_hello, (name, "say hello"), {}, list)
    return services


def nightcore(lab: Lab) -> Iterator[Result]:
    programs = find(lab.parameters["nightcore"])
    with tempfile.TemporaryDirectory(prefix="offpath-nightcore-", dir="/dev/shm") as ipc:
        for label, chain in CHAINS.items():
            for clients, how in {CLIENTS: "", 1: " at one connection"}.items():
                samples = throughput(lab, PATH, partial(_both, chain, programs, ipc), clients)
                yield beside(samples, PEER, "nightcore", at_least=1, how=f", as {label}{how}")
