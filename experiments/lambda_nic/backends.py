"""The back ends and the workloads of §6.1 and §6.2: the set-up that these experiments share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.resources import files

from offpath.base.errors import OffpathError
from offpath.lab import Lab, lambdas, load, servers, sockets
from offpath.lab.lambdas import Call, Report, Server
from offpath.targets import Service, Target, Unsupported

SERIES = {
    "lambda": "Lambda on memif",
    "python": "Bare metal (Python)",
    "container": "OpenFaaS-style container",
    "native": "Native service",
    "lambda-udp": "Lambda on UDP",
}
BASELINES = {"python": "bare metal", "container": "the OpenFaaS-style container"}
WORKLOADS = {"web": "Web server", "kv": "Key-value client", "grey": "Image transformer"}
NEEDS = [*lambdas.NEEDS, "memcached", "haproxy", "runc", "taskset"]
#: The hardware threads of the paper's server.
PARALLEL = 56
PIXELS = 256 * 256
KEYS, VALUE_BYTES = 16, 64
CONTAIN = ["offpathd", "contain"]

METHOD = """\
One client stands for the paper's gateway, times each request and checks every byte of each reply. \
The lambdas are those of examples/lambda, in WebAssembly with cycle limits on, on one thread of \
the runtime. They are called over a DPDK memif, which stands for the NIC's wire. Bare metal is the \
paper's Python service, with a thread for each connection. The container is that service under \
runc, behind HAProxy, without the paper's overlay network. HTTP connections stay open. Each \
repeat starts everything anew, and its series take turns in shuffled order.

One core stands for the paper's master node, with the client and HAProxy. Another stands for the \
worker, and the back ends are pinned to it. So the runtime has one core as fast as the \
baselines', where the paper's has a NIC's 56 slow ones: these ratios measure the software path, \
and say nothing of a NIC."""

EXTRA = """\
The paper has neither the native service, which is one epoll thread in Rust, nor lambdas on a UDP \
socket. They tell the gain of leaving the kernel from that of leaving Python. The key-value client \
sends SETs and GETs of 64 bytes in turn to a real memcached, by kernel sockets in every series. \
The image has 256 × 256 pixels."""


def source() -> str:
    """Of the Python service."""
    return files(__package__).joinpath("workloads/service.py").read_text()


def calls(workload: str, seed: int) -> list[Call]:
    values = {b"key%d" % it: (b"%d " % it).ljust(VALUE_BYTES, b"x") for it in range(KEYS)}
    if workload == "grey":
        return [lambdas.grey_call(PIXELS, seed)]
    return lambdas.kv_calls(values) if workload == "kv" else lambdas.web_calls()


def need_containers(target: Target) -> None:
    try:
        target.run([*CONTAIN, "--", "true"])
    except OffpathError as error:
        cause, cure = str(error).splitlines()[-1], "run it as root, or allow user namespaces"
        raise Unsupported(f"it needs a container ({cause}); {cure}") from error


class Rig(ExitStack):
    """Every back end has all of the workloads. Those that sleep when idle stay up between turns."""

    def __init__(self, lab: Lab, work: Mapping[str, Sequence[Call]], webs: int = 1) -> None:
        super().__init__()
        self.lab, self.target = lab, (target := lab.target)
        self.files = {name: lambdas.write_calls(target, name, it) for name, it in work.items()}
        self._counts = {name: len(it) for name, it in work.items()}
        self._on_master, self._on_worker = sockets.two_cores(target)
        self._memcached = servers.memcached(target)
        self._functions = lambdas.web(target, webs) | lambdas.grey(target)
        self._functions |= lambdas.kv(target, self._memcached)
        self._python = ["python3", target.write("service.py", source())]
        self._servers: dict[str, Server] = {}

    def _runtime(self, series: str, port: str) -> AbstractContextManager[Server]:
        return lambdas.runtime(self.target, series, self._functions, port, self._on_worker)

    def _start(self, series: str) -> Server:
        target, memcached = self.target, self._memcached
        if series == "lambda-udp":
            return self.enter_context(self._runtime(series, "udp"))
        address = target.reserve_address()
        python = [*self._python, address, memcached]
        native = [load.PROGRAM, "lambda-baseline", address, f"--memcached={memcached}"]
        command = {
            "native": [*self._on_worker, *native],
            "python": [*self._on_worker, *python],
            "python-all": python,
            # runc may reset the affinity that it inherits.
            "container": [*CONTAIN, "--", *self._on_worker, *python],
        }[series]
        pid = target.start(series, command, address)
        if series != "container":
            return Server(address, "http", [pid])
        front = servers.behind_haproxy(target, "gateway", Service(f"http://{address}"))
        (gateway,) = front.pids["proxy"]
        target.run(["taskset", "--all-tasks", "-cp", self._on_master[-1], str(gateway)])
        return Server(front.address, "http", [*self._family(pid), gateway])

    def _family(self, pid: int) -> list[int]:
        children = self.target.run(["sh", "-c", f"cat /proc/{pid}/task/*/children"]).split()
        return [pid, *(it for child in children for it in self._family(int(child)))]

    def start(self, series: Collection[str]) -> None:
        """Makes each call once and in order, so that no GET comes before its key's SET."""
        if "container" in series:
            need_containers(self.target)
        for name in (it for it in series if it != "lambda"):
            server = self._servers[name] = self._start(name)
            for work, file in self.files.items():
                server.load(self.target, file, count=self._counts[work])

    @contextmanager
    def turn(self, series: str) -> Iterator[Server]:
        if series != "lambda":
            yield self._servers[series]
            return
        with self._runtime(series, lambdas.memif(self.target, series)) as server:
            yield server

    def load(self, server: Server, work: str, in_flight: int) -> Report:
        """A sample that is shorter than the first round trip is taken again, for twice as long."""
        seconds = self.lab.parameters["seconds"]
        while True:
            options = {"in_flight": in_flight, "seconds": seconds, "warm_up": seconds / 4}
            report = server.load(self.target, self.files[work], self._on_master, **options)
            if report.rps:
                return report
            seconds *= 2

    def sample(self, series: str, work: str, in_flight: int) -> Report:
        with self.turn(series) as server:
            return self.load(server, work, in_flight)
