"""The back ends and the workloads of §6.1 and §6.2: the set-up that these experiments share."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from importlib.resources import files
from typing import Any

from offpath.base.errors import OffpathError
from offpath.lab import Lab, lambdas, load, servers, sockets
from offpath.lab.lambdas import Call, Report, Server
from offpath.lab.worker import Worker
from offpath.targets import Target, Unsupported
from offpath.targets.target import own_pid

SERIES = {
    "lambda": "Lambda on DPDK",
    "python": "Bare metal (Python)",
    "container": "OpenFaaS-style container",
    "native": "Native service",
    "lambda-udp": "Lambda on UDP",
}
BASELINES = {"python": "bare metal", "container": "the OpenFaaS-style container"}
WORKLOADS = {"web": "Web server", "kv": "Key-value client", "grey": "Image transformer"}
NEEDS = [lambdas.RUNTIME, load.PROGRAM, "memcached", "haproxy", "runc", "taskset"]
TARGETS, VM_PARTS = ("local", "vm", "inventory"), ("guest-programs", "dpu-lambdas")
#: For each of a DPU's cores, so that the hash of their ports leaves none idle.
FLOWS = 4
#: The hardware threads of the paper's server.
PARALLEL = 56
PIXELS = 256 * 256
KEYS, VALUE_BYTES = 16, 64
#: Parameters under emulation, where a request may otherwise wait for longer than its client does.
EMULATED = {"seconds": 2.0, "most_in_flight": 4, "rounds": 1, "repeats": 2}
CONTAIN = ["offpathd", "contain"]

METHOD = """\
One client stands for the paper's gateway, times each request and checks every byte of each reply. \
The lambdas are those of examples/lambda, in WebAssembly with cycle limits on, on DPDK. \
Bare metal is the \
paper's Python service, with a thread for each connection. The container is that service under \
runc, behind HAProxy, without the paper's overlay network. HTTP connections stay open. Each \
repeat starts everything anew, and its series take turns in shuffled order.

With a DPU, the runtime has all of its cores and its data port, and the baselines have one core of \
its host. The second worker is the paper's master node, with the client, HAProxy and memcached.

With none, one core stands for the master node and another for the worker, to which every back end \
is pinned. A memif stands for the NIC's wire. So the runtime has one core as fast as the \
baselines', where the paper's has a NIC's 56 slow ones: these ratios measure the software path, \
and say nothing of a NIC."""

EXTRA = """\
The paper has neither the native service, which is one epoll thread in Rust, nor lambdas on a UDP \
socket. They tell the gain of leaving the kernel from that of leaving Python. The key-value client \
sends SETs and GETs of 64 bytes in turn to a real memcached, by kernel sockets in every series. \
The image has 256 × 256 pixels."""


def script(target: Target, name: str) -> str:
    """Copies one of `workloads` to the target, and returns its path there."""
    return target.write(name, files(__package__).joinpath("workloads", name).read_text())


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


def family(machine: Target, pid: int) -> list[int]:
    """A process and all that it has started."""
    own = own_pid(pid)
    # A thread, or a child, may end meanwhile.
    listing = f"cat /proc/{own}/task/*/children 2>/dev/null || true"
    children = machine.run(["sh", "-c", listing]).split()
    return [pid, *(it for child in children for it in family(machine, pid - own + int(child)))]


class Nic:
    """Where lambdas run: on a worker's DPU, or else on a core of its host."""

    def __init__(self, worker: Worker) -> None:
        worker.need(worker.dpu, [lambdas.RUNTIME])
        self._worker = worker
        self.on_master, self.on_worker = sockets.two_cores(worker.host)
        self._dpdk = lambdas.with_dpdk(worker.dpu)
        self._cores = int(worker.dpu.run(["nproc"])) if worker.model else 1
        if worker.caller is not worker.host:
            self.on_master = []

    @contextmanager
    def serve(
        self, name: str, functions: lambdas.Functions, is_udp: bool = False
    ) -> Iterator[Server]:
        worker = self._worker
        if worker.model:
            port = "udp" if is_udp else lambdas.data_port(worker)
            prefix, listen = self._dpdk, worker.dpu.reserve_address()
        else:
            port = "udp" if is_udp else lambdas.memif(worker.host, name)
            prefix, listen = [*self._dpdk, *self.on_worker], ""
        with lambdas.runtime(
            worker.dpu, name, functions, port, prefix, listen=listen, cores=self._cores
        ) as server:
            # Across a real wire, the client has a kernel's socket as it has for the baselines.
            yield replace(server, port="udp") if worker.model else server

    def load(self, server: Server, calls: str, seconds: float, in_flight: int) -> Report:
        """A sample that is shorter than the first round trip is taken again, for twice as long."""
        prefix = [*self.on_master, *([] if self._worker.model else self._dpdk)]
        options = {"in_flight": in_flight}
        if server.port == "udp" and self._cores > 1:
            options["flows"] = min(in_flight, FLOWS * self._cores)
        while True:
            report = server.load(
                self._worker.caller, calls, prefix, seconds=seconds, warm_up=seconds / 4, **options
            )
            if report.rps:
                return report
            seconds *= 2


class Rig(ExitStack):
    """Every back end has all of the workloads. Those that sleep when idle stay up between turns."""

    def __init__(self, lab: Lab, work: Mapping[str, Sequence[Call]], webs: int = 1) -> None:
        super().__init__()
        self.lab, self.worker = lab, (worker := Worker(target := lab.target, has_caller=True))
        worker.need(worker.caller, ["memcached"])
        self.files = {name: lambdas.write_calls(target, name, it) for name, it in work.items()}
        self._counts = {name: len(it) for name, it in work.items()}
        self._nic, self._memcached = Nic(worker), servers.memcached(worker.caller)
        self._functions = lambdas.web(target, webs) | lambdas.grey(target)
        self._functions |= lambdas.kv(target, self._memcached)
        self._python = ["python3", script(target, "service.py")]
        self._servers: dict[str, Server] = {}
        #: By series that is up, each of its processes with its machine.
        self.processes: dict[str, list[tuple[Target, int]]] = {}

    @contextmanager
    def _runtime(self, series: str) -> Iterator[Server]:
        with self._nic.serve(series, self._functions, series == "lambda-udp") as server:
            self.processes[series] = [(self.worker.dpu, it) for it in server.pids]
            yield server

    def _start(self, series: str) -> Server:
        host, caller, memcached = self.worker.host, self.worker.caller, self._memcached
        if series == "lambda-udp":
            return self.enter_context(self._runtime(series))
        address, pinned = host.reserve_address(), self._nic.on_worker
        python = [*self._python, address, memcached]
        native = [load.PROGRAM, "lambda-baseline", address, f"--memcached={memcached}"]
        command = {
            "native": [*pinned, *native],
            "python": [*pinned, *python],
            "python-all": python,
            # runc may reset the affinity that it inherits.
            "container": [*CONTAIN, "--", *pinned, *python],
        }[series]
        pid = host.start(series, command, address)
        own = self.processes[series] = [(host, it) for it in family(host, pid)]
        if series == "container":
            gateway = servers.haproxy_command(
                caller, "gateway", {(front := caller.reserve_address()): address}
            )
            own.append((caller, caller.start("gateway", [*self._nic.on_master, *gateway], front)))
            address = front
        return Server(address, "http", [pid for _, pid in own])

    def start(self, series: Collection[str]) -> None:
        """Makes each call once and in order, so that no GET comes before its key's SET."""
        if "container" in series:
            self.worker.need(self.worker.caller, ["haproxy"])
            need_containers(self.worker.host)
        for name in (it for it in series if it != "lambda"):
            server = self._servers[name] = self._start(name)
            for work, file in self.files.items():
                server.load(self.worker.caller, file, count=self._counts[work])

    def turn(self, series: str) -> AbstractContextManager[Server]:
        return self._runtime(series) if series == "lambda" else nullcontext(self._servers[series])

    def load(self, server: Server, work: str, in_flight: int) -> Report:
        parameters = self.lab.parameters
        in_flight = min(in_flight, parameters.get("most_in_flight", in_flight))
        return self._nic.load(server, self.files[work], parameters["seconds"], in_flight)

    def sample(self, series: str, work: str, in_flight: int) -> Report:
        with self.turn(series) as server:
            return self.load(server, work, in_flight)

    def sweep(self, **axes: Iterable[Any]) -> Iterator[dict[str, Any]]:
        return (it | {"fidelity": self.worker.fidelity} for it in self.lab.sweep(**axes))
