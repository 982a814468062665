"""A throwaway cluster on this machine: a real control plane, registry and kubelets.

    with Cluster(logs, ["a", "a-dpu"]) as cluster:
        cluster.boot()
        cluster.join()
        cluster.install()

Its networks exist only inside namespaces, so nothing in it can reach this machine's or be reached.
"""

import os
import platform
import secrets
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Self, TypeVar

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.processes import Processes
from offpath.kubernetes import control, registry
from offpath.kubernetes.control import ControlPlane, is_ready
from offpath.kubernetes.network import Network
from offpath.kubernetes.node import DPU_PORT, DPU_SUFFIX, HOST_PORT, PAUSE, Node, cni_plugins
from offpath.kubernetes.registry import Registry
from offpath.provision.kubernetes import images
from offpath.provision.kubernetes.app import NAMESPACE
from offpath.targets import Local, Unsupported

T = TypeVar("T")

PROGRAMS = [
    *("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"),
    *("etcd", "containerd", "runc", "docker-registry", "openssl", "readelf"),
    *images.PROGRAMS,
]
#: The `schedulerName` of the scheduler that asks the extender.
EXTENDED = "offpath-scheduler"
#: A host's data port and its DPU's, which here have a cable to themselves.
LINK = (f"{HOST_PORT}/30", f"{DPU_PORT}/30")
TIME_LIMIT_S = 120
POLL_S = 0.2


def obstacle() -> str | None:
    """Why this machine cannot run one."""
    if os.geteuid() != 0:
        return "a cluster needs root, for its namespaces and cgroups"
    if platform.machine() != "x86_64":
        return "a cluster needs an x86-64 machine"
    absent = [it for it in PROGRAMS if not installation.which(it)]
    absent += [] if cni_plugins() else ["the CNI plugins"]
    return (
        f"a cluster needs {', '.join(absent)}; run `offpath setup kubernetes`" if absent else None
    )


class Cluster(ExitStack):
    def __init__(self, logs: Path, nodes: Sequence[str]) -> None:
        """A node `NAME-dpu` is the DPU of `NAME`."""
        super().__init__()
        if reason := obstacle():
            raise Unsupported(reason)
        self._logs, self._names = logs, list(nodes)

    def __enter__(self) -> Self:
        try:
            self._lay_out()
        except BaseException:
            self.close()
            raise
        return self

    def _lay_out(self) -> None:
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="offpath-cluster-")))
        local = self.enter_context(Local(self._logs))
        # A proxy of this machine's is out of the nodes' reach.
        variables = {"PATH": installation.search_path(), "HOME": str(scratch)}
        self._processes = Processes(scratch, self._logs, variables.copy, process_group=0)
        self.enter_context(closing(self._processes))
        self.callback(self._kill_all)

        #: Where the control plane, the registry and clients are. It routes between the nodes.
        self.network = Network(local, "control-network")
        self.network.ip(
            "link add switch type bridge",
            f"address add {control.ADDRESS}/24 dev switch",
            f"address add {control.SERVICE_ADDRESS}/32 dev lo",
            "link set switch up",
        )
        forward = "echo 1 >/proc/sys/net/ipv4/ip_forward"
        self.network.run(["sh", "-c", forward])
        self.api = ControlPlane(self._processes, self.network, self._names)
        self.api.start_server()
        self.registry = Registry(self._processes, self.network, control.ADDRESS)
        self.registry.push(images.idle(PAUSE))
        self.registry.push(images.offpath(["amd64"]))

        self.nodes: dict[str, Node] = {}
        key = secrets.token_hex(32)
        for number, name in enumerate(self._names, start=1):
            network = Network(local, f"{name}-network")
            node = self.nodes[name] = Node(self._processes, network, name, number)
            self.callback(node.power_off)
            node.configure(self.api.kubeconfig(f"system:node:{name}"), self.registry.url, key)
            self._plug(node, f"port{number}")
        for dpu in filter(lambda node: node.is_dpu, self.nodes.values()):
            host = self.nodes[dpu.name.removesuffix(DPU_SUFFIX)]
            host.network.ip(f"link add link0 type veth peer name link0 netns {dpu.network.pid}")
            for node, address in zip((host, dpu), LINK, strict=True):
                node.network.ip(f"address add {address} dev link0", "link set link0 up")

    def _kill_all(self) -> None:
        """Nothing is worth saving, and an API server takes a minute to end in order."""
        for process in self._processes.processes.values():
            process.kill()

    def _plug(self, node: Node, port: str) -> None:
        self.network.ip(
            f"link add {port} type veth peer name eth0 netns {node.network.pid}",
            f"link set {port} master switch up",
            f"route add {node.pod_network} via {node.address}",
        )
        node.network.ip(
            f"address add {node.address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {control.ADDRESS}",
        )

    def boot(self) -> None:
        """Starts each node's containerd. What it is given now is in its kubelet's first report."""
        for node in self.nodes.values():
            node.power_on()
            node.pull(PAUSE)

    def join(self) -> None:
        """Starts the kubelets, the controllers and the stock scheduler."""
        self.api.await_server()
        for node in self.nodes.values():
            node.start_kubelet()
        self.api.start_controllers()
        self.api.start_scheduler("default-scheduler")

        def are_open() -> bool:
            found = self.api.call("GET", "/api/v1/nodes")["items"]
            taints = [it["effect"] for node in found for it in node["spec"].get("taints", [])]
            return sum(map(is_ready, found)) == len(self.nodes) and "NoSchedule" not in taints

        self.await_("the nodes are ready", are_open)

    def install(
        self, parts: Sequence[str] = ("controller", "webhook", "netns", "extender")
    ) -> None:
        """Applies those manifests of `kubernetes/`, and waits for their pods."""
        folder = installation.root() / "kubernetes"
        self.api.run_kubectl("apply", "--validate=false", f"--filename={folder}/0-namespace.yaml")
        registries = {"registries": f"{registry.NAME}={self.registry.url}"}
        settings = {"metadata": {"name": "offpath"}, "data": registries}
        self.api.call("POST", f"/api/v1/namespaces/{NAMESPACE}/configmaps", settings)
        if "extender" in parts:
            dpu = next(node for node in self.nodes.values() if node.is_dpu)
            labels = {"metadata": {"labels": {"heteropod.offpath/extender": "true"}}}
            self.api.call("PATCH", f"/api/v1/nodes/{dpu.name}", labels)
            self.api.start_scheduler(EXTENDED, dpu.address)
        self.api.run_kubectl("apply", *(f"--filename={folder / part}.yaml" for part in parts))
        count = sum(len(self.nodes) if part == "netns" else 1 for part in parts)
        self.await_(
            "HeteroK8s is ready", lambda: sum(map(is_ready, self.api.pods(NAMESPACE))) == count
        )
        if "webhook" in parts:
            self.await_webhook()

    def await_webhook(self) -> None:
        """The API server learns its address and its certificate a moment after it is ready."""
        containers = [{"name": name, "image": PAUSE} for name in ("app", "sidecar")]
        metadata = {"name": "trial", "annotations": {"heteropod.offpath/dpu-containers": "sidecar"}}
        pod = {"metadata": metadata, "spec": {"containers": containers}}

        def answers() -> bool:
            with suppress(OffpathError):
                return bool(self.api.call("POST", f"{control.PODS}?dryRun=All", pod))
            return False

        self.await_("the webhook answers", answers)

    def await_(self, what: str, probe: Callable[[], T | None], every: float = POLL_S) -> T:
        """Waits for `probe` to find something."""
        give_up = time.monotonic() + TIME_LIMIT_S
        while not (found := probe()):
            if time.monotonic() > give_up:
                events = self.api.call("GET", "/api/v1/events?fieldSelector=type=Warning")["items"]
                said = [f"\n{it['involvedObject']['name']}: {it['message']}" for it in events[-10:]]
                raise OffpathError(
                    f"it took over {TIME_LIMIT_S} s until {what}; see {self._logs}{''.join(said)}"
                )
            time.sleep(every)
        return found
