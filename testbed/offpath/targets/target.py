"""What every target can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

from offpath import apps
from offpath.apps import Manifest
from offpath.base import machine
from offpath.base.errors import OffpathError
from offpath.base.traces import Trace

Fidelity = Literal["hardware", "software", "emulated", "simulated"]

#: No process id reaches 2^22, so in a target's ids the bits above say which machine has it.
PID_BITS = 22
#: Prints a machine's back ends and its RDMA port as JSON, without what DOCA logs meanwhile.
PROBE = ["sh", "-c", "offpathd probe 2>/dev/null"]


def own_pid(pid: int) -> int:
    """A target's id of a process, as the machine that runs it knows it."""
    return pid % (1 << PID_BITS)


class Unsupported(OffpathError):
    """The target lacks what an experiment needs, which is then skipped."""


@dataclass(frozen=True)
class Place:
    """One side of a worker. Workers are counted from 0, in the order of a manifest's `nodes`.

    `Target.ingress` is the one place that is no worker's.
    """

    node: int
    side: Literal["host", "dpu", "ingress"] = "host"


@dataclass(frozen=True)
class Service:
    """Processes that together answer at one address."""

    url: str
    #: Process ids by role. Those of every role but `function` are the data plane.
    pids: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: The URL of the metrics of an app's gateway, where the target can fetch them.
    metrics: str | None = None

    @property
    def address(self) -> str:
        return self.url.removeprefix("http://")

    def behind(self, front: "Service") -> "Service":
        """This service as it is reached through `front`, with the processes of both."""
        roles = {*self.pids, *front.pids}
        both = {role: [*self.pids.get(role, []), *front.pids.get(role, [])] for role in roles}
        return Service(front.url, both)


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes


class Target(ABC):
    """One session on a target. All that it has started ends when its `with` block does."""

    name: ClassVar[str]
    #: Of what the session has run so far.
    fidelity: Fidelity
    #: The fabric that an app gets unless its manifest names another.
    fabric: Literal["soft", "tcp", "verbs", "doca"]
    #: Whether a worker has a `dpu` side, and an app's engines run there.
    has_dpu: bool
    #: Where a proxy in front of an app belongs. `None` is where clients run.
    ingress: Place | None = None
    #: How many workers have machines of their own.
    workers: int = 0
    #: The file that describes it.
    file: ClassVar[Path | None] = None

    def __init__(self, logs: Path) -> None:
        #: Where each process's output goes, as `NAME.log`.
        self.logs = logs
        #: The names of those on which the session has run something.
        self.machines: set[str] = set()
        #: What `--set` changes in each app that is deployed, and whether one has been.
        self.settings: Mapping[str, Any] = {}
        self.has_deployed = False
        #: Whether `python3` is the user's, as it is for an experiment of their own.
        self.is_users = False

    @contextmanager
    def afresh(self, logs: Path) -> Iterator[Self]:
        """Another session like this one, which then takes on what that has run."""
        with type(self)(logs) as other:
            other.settings, other.is_users = self.settings, self.is_users
            yield other
        self.fidelity = other.fidelity
        self.machines |= other.machines
        self.has_deployed |= other.has_deployed

    def _with_settings(self, manifest: Manifest) -> Manifest:
        self.has_deployed = True
        return apps.changed(manifest, self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def close(self) -> None: ...

    @classmethod
    @abstractmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        """What `offpath up` does."""

    @classmethod
    @abstractmethod
    def machine(cls) -> dict[str, Any]:
        """What a run's manifest records about the hardware and the kernel."""

    def has_doca(self) -> bool:
        """Whether its engines and their hosts can use Comch and DMA."""
        return False

    def dpu_model(self) -> str | None:
        """That of the first worker's DPU, as an inventory names it."""
        return None

    def window(self) -> str | None:
        """A devdax device of the first worker and its DPU, whose contents may be overwritten."""
        return None

    @abstractmethod
    def has(self, program: str) -> bool: ...

    @abstractmethod
    def reserve_address(self, place: Place | None = None) -> str:
        """A `HOST:PORT` of `place` that nothing else will take, and that other places can reach."""

    @abstractmethod
    def write(self, name: str, text: str) -> str:
        """Makes a scratch file, and returns its path on the target."""

    def put(self, name: str, content: bytes) -> str:
        """Like `write`, for a program."""
        file = Path(self.write(name, ""))
        file.write_bytes(content)
        file.chmod(0o755)
        return str(file)

    @property
    @abstractmethod
    def own_folder(self) -> str:
        """For sockets and state. Each machine has a folder of its own at this path."""

    @abstractmethod
    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        """Starts a process, waits until it accepts connections, and returns its id.

        With no `place`, it runs where clients do.
        """

    @abstractmethod
    def run(
        self,
        command: Sequence[str],
        interrupt_after: float | None = None,
        place: Place | None = None,
    ) -> str:
        """Runs a command to its end, or to a SIGINT after that many seconds. Returns its output."""

    @abstractmethod
    def deploy(self, name: str, manifest: Manifest) -> Service:
        """Brings an app up and waits until it is ready."""

    def deploy_on_hosts(self, name: str, manifest: Manifest) -> Service:
        """Like `deploy`, with each engine on its worker's host."""
        if self.has_dpu:
            raise Unsupported(f"the {self.name} target runs engines only on its DPUs")
        return self.deploy(name, manifest)

    @abstractmethod
    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        """Changes a tenant's weight in the running app `name`."""

    @abstractmethod
    def traces(self, name: str) -> list[Trace]:
        """The latest traced requests of the running app `name`."""

    @abstractmethod
    def await_output(self, name: str, pattern: str) -> str:
        """Waits for a process or app to print a match of `pattern`. Returns its first group."""

    @abstractmethod
    def stop(self, name: str) -> None:
        """Ends a process or app ahead of the rest."""

    @abstractmethod
    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        """One GET, or a POST of `form`."""

    def cpu_use(self) -> dict[str, dict[str, float]]:
        """`machine.cpu_use` of each real machine that it runs on, by name."""
        return {"local": machine.cpu_use()}

    @abstractmethod
    def cpu_seconds(self, pids: Sequence[int]) -> float:
        """The CPU time that these processes have used so far, in user and kernel mode."""
