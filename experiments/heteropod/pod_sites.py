"""The two places where Figure 11 starts pods: a throwaway cluster, or an inventory's own."""

import math
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from offpath.kubernetes import control, registry
from offpath.kubernetes.cluster import EXTENDED, TIME_LIMIT_S, Cluster
from offpath.kubernetes.control import PODS
from offpath.kubernetes.deployed import CURE, Deployed
from offpath.kubernetes.node import DPU_SUFFIX
from offpath.provision.kubernetes.oci import Image
from offpath.targets import Target, Unsupported
from offpath.targets.inventory import Remote

Pod = dict[str, Any]


class Site(Protocol):
    workers: Sequence[str]
    #: What an image's name begins with.
    registry: str
    #: The address to which a function connects as its first act.
    clock: tuple[str, int]

    def provide(self, homes: Mapping[Image, str]) -> None:
        """Publishes each image, and caches it on that worker."""

    def leave_to_scheduler(self, pod: Pod, with_extender: bool) -> None: ...

    def create(self, pod: Pod) -> float:
        """Returns the seconds until the clock is called, or infinity."""

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]: ...

    def ctr(self, node: str, *arguments: str) -> str: ...


class Throwaway:
    def __init__(self, target: Target, workers: int, cleanup: ExitStack) -> None:
        """The first worker has a DPU, for the extender."""
        self.workers: Sequence[str] = [f"worker{it}" for it in range(workers)]
        self.registry, self.clock = registry.NAME, (control.ADDRESS, 7000)
        nodes = [*self.workers, self.workers[0] + DPU_SUFFIX]
        self._cluster = cleanup.enter_context(Cluster(target.logs, nodes))
        listener = self._cluster.network.inside(lambda: socket.create_server(self.clock))
        self._listener = cleanup.enter_context(listener)
        self._listener.settimeout(TIME_LIMIT_S)

    def provide(self, homes: Mapping[Image, str]) -> None:
        self._cluster.boot()
        for image, home in homes.items():
            self._cluster.registry.push(image)
            self._cluster.nodes[home].pull(image.name)
        self._cluster.join()
        self._cluster.install(["extender"])

    def leave_to_scheduler(self, pod: Pod, with_extender: bool) -> None:
        pod["spec"] |= {"schedulerName": EXTENDED} if with_extender else {}

    def create(self, pod: Pod) -> float:
        began = time.monotonic()
        self.call("POST", PODS, pod)
        try:
            self._listener.accept()[0].close()
        except TimeoutError:
            return math.inf
        return time.monotonic() - began

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        return self._cluster.api.call(method, path, body)

    def ctr(self, node: str, *arguments: str) -> str:
        return self._cluster.nodes[node].ctr(*arguments)


class OnInventory:
    def __init__(self, target: Remote, workers: int, cleanup: ExitStack) -> None:
        cluster = self._cluster = Deployed(target, cleanup)
        self.workers: Sequence[str] = cluster.workers[:workers]
        self.registry, self.clock = cluster.registry, (cluster.ip, cluster.clock_port)
        self.call, self.ctr = cluster.call, cluster.ctr
        if len(self.workers) < 2 or not (dpu := cluster.extender_node()):
            raise Unsupported(f"it needs two workers in Kubernetes, and the extender; {CURE}")
        target.machines.add(dpu)

    def provide(self, homes: Mapping[Image, str]) -> None:
        self._cluster.publish(list(homes))
        for image, home in homes.items():
            self.ctr(home, "images", "pull", "--plain-http", image.name)

    def leave_to_scheduler(self, pod: Pod, with_extender: bool) -> None:
        """The cluster's one scheduler always asks the extender, which can be told to abstain."""
        pod["metadata"]["labels"] = {"heteropod.offpath/extender": str(with_extender).lower()}
        named = [{"key": "metadata.name", "operator": "In", "values": [it]} for it in self.workers]
        terms = {"nodeSelectorTerms": [{"matchFields": [it]} for it in named]}
        required = {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        pod["spec"]["affinity"] = {"nodeAffinity": required}

    def create(self, pod: Pod) -> float:
        return self._cluster.time("POST", PODS, pod)


@contextmanager
def open_site(target: Target, workers: int) -> Iterator[Site]:
    """With that many workers, or as many as an inventory has."""
    with ExitStack() as cleanup:
        if isinstance(target, Remote):
            yield OnInventory(target, workers, cleanup)
        else:
            yield Throwaway(target, workers, cleanup)
