"""hetero-socket's brokers, and two ways to time a TCP connection with or without one."""

import json
import platform
import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.base.processes import POLL_S, TIME_LIMIT_S
from offpath.lab.worker import Worker
from offpath.targets import Local, Target, Unsupported
from offpath.targets.target import PROBE

PROGRAM = "offpath-socket"
MIB = 1 << 20
#: sockperf has room for only 600,000 round trips a second, unless it is given a higher limit.
SOCKPERF_RATE = 5_000_000
SOCKPERF_LARGEST = 1 << 16


class Kernel:
    """Plain TCP, wherever a `Broker` could stand."""

    prefix: Sequence[str] = ()

    @contextmanager
    def carrying(self, at_least: float = 1) -> Iterator[None]:
        yield


class Broker(Kernel):
    def __init__(
        self, target: Target, name: str, options: Sequence[str] = (), socket: str = ""
    ) -> None:
        self._target, self._name = target, name
        # A path, unlike an abstract name, is the same in every network namespace.
        self._address = f"{target.own_folder}/{socket or name}.sock"
        self.pid = target.start(name, [PROGRAM, "broker", "--listen", self._address, *options])
        target.await_output(name, "(ready)")
        #: Runs the command that follows it under hetero-socket.
        self.prefix = [PROGRAM, "exec", "--broker", self._address, "--"]

    @classmethod
    def reserving(cls, target: Target, name: str, size: str) -> "Broker":
        """One that gives each direction of a connection a fixed buffer, and nothing elastic."""
        return cls(target, name, ["--record", size, "--arena", "0"])

    def status(self) -> dict[str, int]:
        command = [PROGRAM, "status", "--broker", self._address]
        status: dict[str, int] = json.loads(self._target.run(command))
        return status

    def _carried(self) -> int:
        return self.status()["bytes"] or 0

    @contextmanager
    def carrying(self, at_least: float = 1) -> Iterator[None]:
        """Fails unless so many bytes take the fast path meanwhile, as falling back is silent."""
        before = self._carried()
        yield
        if (moved := self._carried() - before) < at_least:
            raise OffpathError(f"{self._name} carried only {moved} bytes; the rest took plain TCP")


def cluster_key(worker: Worker, name: str) -> str:
    """The path of a new one on the host and on the DPU, which only root can read."""
    given, own = (
        worker.target.write(name, secrets.token_hex(32)),
        f"{worker.host.own_folder}/{name}.key",
    )
    for machine in {worker.host, worker.dpu}:
        machine.run(["sh", "-c", 'umask 77 && cat "$0" >"$1"', given, own])
    return own


def has_rdma(worker: Worker) -> bool:
    return all(json.loads(it.run(PROBE))["rdma_device"] for it in (worker.host, worker.dpu))


class Pair(Broker):
    """One on a host and one on its DPU, joined by RDMA or else by that `window`."""

    def __init__(
        self, worker: Worker, name: str, window: str | None = None, options: Sequence[str] = ()
    ) -> None:
        options = [*options, *(["--window", window] if window else ["--rdma"])]
        options += ["--link", worker.dpu.reserve_address(), "--key-file", cluster_key(worker, name)]
        self._far = Broker(worker.dpu, f"{name}-dpu", [*options, "--side", "dpu"], name)
        super().__init__(worker.host, name, [*options, "--side", "host"])
        until(f"{name}'s two brokers to meet", lambda: self._far.status()["partner"])

    def _carried(self) -> int:
        return super()._carried() + self._far._carried()


def patience(target: Target) -> list[str]:
    """A broker's options. An emulated program always seems to have left its input unread."""
    return ["--stall", "1h"] if target.fidelity == "emulated" else []


def until(what: str, is_so: Callable[[], object]) -> None:
    give_up = time.monotonic() + TIME_LIMIT_S
    while not is_so():
        if time.monotonic() > give_up:
            raise OffpathError(f"it took over {TIME_LIMIT_S:.0f} s for {what}")
        time.sleep(POLL_S)


def two_cores(target: Target) -> tuple[list[str], list[str]]:
    """Prefixes that pin a client and a server, each to a core of its own if there are two."""
    allowed = int(target.run(["sh", "-c", "taskset -p $$"]).split()[-1].replace(",", ""), 16)
    cores = [it for it in range(allowed.bit_length()) if allowed >> it & 1]
    return ["taskset", "-c", str(cores[0])], ["taskset", "-c", str(cores[:2][-1])]


def compiled(target: Target, name: str, source: str) -> str:
    """Builds a C program for that machine, there if it has a compiler. Returns its path."""
    flags = ["-O2", "-pthread", "-o"]
    if target.has("cc"):
        program = f"{target.own_folder}/{name}"
        target.run(["cc", *flags, program, target.write(f"{name}.c", source)])
        return program
    architecture = target.run(["uname", "-m"]).strip()
    compiler = "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    with Local(target.logs) as here:
        if not here.has(compiler):
            raise Unsupported(f"it needs cc on the machines, or {compiler} here")
        built = Path(here.own_folder, name)
        here.run([compiler, *flags, str(built), here.write(f"{name}.c", source)])
        return target.put(f"{name}-{secrets.token_hex(4)}", built.read_bytes())


class Sockperf:
    """Unmodified sockperf, one end on each core. A sample takes two seconds more than is asked."""

    def __init__(self, target: Target, name: str, path: Kernel) -> None:
        self._target, self._path, address = target, path, target.reserve_address()
        host, _, port = address.rpartition(":")
        self._where = ["--tcp", "--ip", host, "--port", port]
        self._core, other = two_cores(target)
        server = ["sockperf", "server", *self._where, "--uc-reuseaddr"]
        server += ["--msg-size", str(SOCKPERF_LARGEST)]
        target.start(f"{name}-sockperf", [*other, *path.prefix, *server], address)

    def _run(self, mode: Sequence[str], size: int, seconds: float, pattern: str) -> float:
        client = ["sockperf", *mode, *self._where, "--msg-size", str(size)]
        client += ["--time", str(max(1, round(seconds)))]
        with self._path.carrying():
            output = self._target.run([*self._core, *self._path.prefix, *client])
        if not (found := re.search(pattern, output)):
            raise OffpathError(f"sockperf gave no result:\n{output}")
        return float(found[1])

    def round_trip_us(self, size: int, seconds: float) -> float:
        mode = ["ping-pong", "--full-rtt", "--mps", str(SOCKPERF_RATE)]
        return self._run(mode, size, seconds, r"Round trip is (\S+) usec")

    def gbps(self, size: int, seconds: float) -> float:
        """In gigabytes a second."""
        return size * self._run(["throughput"], size, seconds, r"Message Rate is (\d+)") / 1e9


class Probe:
    """`probe.c`, which has the loops of LMBench's lat_tcp and bw_tcp and starts at once."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._program = compiled(
            target, "probe", files(__package__).joinpath("probe.c").read_text()
        )

    def command(self, mode: str, address: str, *arguments: float) -> list[str]:
        """`serve`, or `latency` or `throughput` with their arguments. These print a number."""
        return [self._program, mode, *address.split(":"), *map(str, arguments)]

    @contextmanager
    def crowd(self, broker: Broker, connections: int, size: int) -> Iterator[list[int]]:
        """Idle connections that have each moved `size` bytes both ways. Gives their processes."""
        target, address = self._target, self._target.reserve_address()
        serve, dial = self.command("serve", address), self.command("crowd", address, size)
        pids = [broker.pid, target.start("crowd-server", [*broker.prefix, *serve], address)]
        with broker.carrying(2 * size * connections):
            pids.append(target.start("crowd", [*broker.prefix, *dial, str(connections)]))
            target.await_output("crowd", "(idle)")
        yield pids
        for name in ("crowd", "crowd-server"):
            target.stop(name)
