"""A node of the throwaway cluster: containerd and a kubelet, in namespaces of their own."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from offpath import installation
from offpath.base.inventory import NETNS_PORT
from offpath.base.processes import Processes
from offpath.kubernetes import registry
from offpath.kubernetes.cgroups import Cgroups
from offpath.kubernetes.control import NODE_GRACE_S, flags
from offpath.kubernetes.network import Network
from offpath.provision.kubernetes.app import KEY

PAUSE = f"{registry.NAME}/pause:1"
DPU_SUFFIX = "-dpu"
HOST_PORT, DPU_PORT = "198.51.100.1", "198.51.100.2"
#: As a DPU's image has it.
DPU_MARK = "offpath/dpu=virtual"
DIE_WITH_US = ["setpriv", "--pdeathsig", "KILL", "--"]


def cni_plugins() -> Path | None:
    """The folder of the standard ones."""
    unpacked = installation.tools() / "root/usr/lib/cni"
    given = [Path(it) for it in os.environ.get("CNI_PATH", "").split(os.pathsep) if it]
    folders = [*given, unpacked, Path("/usr/lib/cni"), Path("/opt/cni/bin")]
    return next((it for it in folders if (it / "bridge").exists()), None)


class Node:
    def __init__(self, processes: Processes, network: Network, name: str, number: int) -> None:
        self.name, self._processes, self._folder = name, processes, processes.scratch / name
        self.address, self.pod_network = f"10.99.0.{10 + number}", f"10.42.{number}.0/24"
        self.is_dpu = name.endswith(DPU_SUFFIX)
        self.network = network
        self._cgroups: Cgroups | None = None

    def _put(self, name: str, text: str) -> None:
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_text(text)

    def configure(self, kubeconfig: str, registry_url: str, cluster_key: str) -> None:
        self._kubeconfig = kubeconfig
        self._put(KEY.lstrip("/"), cluster_key)
        self._put("etc/offpath/netns-link", f"{DPU_PORT}:{NETNS_PORT}")
        hosts = {"server": registry_url, "host": {registry_url: {}}}
        self._put(f"registries/{registry.NAME}/hosts.toml", tomli_w.dumps(hosts))
        routes = [{"dst": "0.0.0.0/0"}]
        addresses = {"type": "host-local", "subnet": self.pod_network, "routes": routes}
        plugins = [
            {"type": "bridge", "bridge": "cni0", "isGateway": True, "ipam": addresses},
            {"type": "offpath-netns", "capabilities": {"io.kubernetes.cri.pod-annotations": True}},
        ]
        chain = {"cniVersion": "1.0.0", "name": "pods", "plugins": plugins}
        self._put("cni/pods.conflist", json.dumps(chain))
        (programs := self._folder / "cni-programs").mkdir()
        for name in ("bridge", "host-local", "loopback"):
            (programs / name).symlink_to(Path(cni_plugins() or "", name))
        (programs / "offpath-netns").symlink_to(installation.which("offpath-netns") or "")
        runtime = {
            "sandbox_image": PAUSE,
            "restrict_oom_score_adj": True,
            "disable_apparmor": True,
            "cni": {"bin_dir": str(programs), "conf_dir": str(self._folder / "cni")},
            "registry": {"config_path": str(self._folder / "registries")},
        }
        containerd = {
            "version": 2,
            "disabled_plugins": ["io.containerd.internal.v1.opt"],
            "plugins": {"io.containerd.grpc.v1.cri": runtime},
        }
        self._put("containerd.toml", tomli_w.dumps(containerd))
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            # Only the cluster's own namespaces lead to it.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": False,
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "resolvConf": "",
            # Nothing answers there, but without it every pod draws a warning.
            "clusterDNS": ["10.43.0.10"],
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            "makeIPTablesUtilChains": False,
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%"},
            "localStorageCapacityIsolation": False,
            # It is renewed every quarter of this.
            "nodeLeaseDurationSeconds": NODE_GRACE_S // 2,
            "nodeStatusUpdateFrequency": "2s",
        }
        self._put("kubelet.json", json.dumps(kubelet))

    def power_on(self) -> None:
        """Up to containerd. It keeps nothing from an earlier boot, like a DPU."""
        self._cgroups = Cgroups(f"offpath-{os.getpid()}-{self.name}")
        unshare = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
        unshare += ["--mount-proc", "--kill-child"]
        boot = ["sh", str(Path(__file__).with_name("boot.sh")), str(self._folder), self.name]
        inside = [*self._cgroups.enter, *self.network.prefix, *unshare, *boot]
        outer = self._processes.start(self.name, [*DIE_WITH_US, *inside])

        def has_booted() -> bool:
            return "containerd successfully booted" in self._processes.log(self.name).read_text()

        self._processes.await_(self.name, "start containerd", has_booted)
        self.pid = int(Path(f"/proc/{outer}/task/{outer}/children").read_text())
        #: Runs the command that follows it on the node.
        self.enter = [*self._cgroups.enter, "nsenter", "--all", f"--target={self.pid}"]

    def start_kubelet(self) -> None:
        options = flags(
            config=self._folder / "kubelet.json", kubeconfig=self._kubeconfig, node_ip=self.address
        )
        if self.is_dpu:
            options += flags(
                node_labels=DPU_MARK, register_with_taints=f"{DPU_MARK}:PreferNoSchedule"
            )
        self._processes.start(f"{self.name}-kubelet", [*self.enter, "kubelet", *options])

    def power_off(self) -> None:
        """At once, with all that runs on it."""
        if self._cgroups:
            if process := self._processes.processes.get(self.name):
                process.kill()
                process.wait()
            self._cgroups.remove()
            self._cgroups = None

    def run(self, command: Sequence[str]) -> str:
        return self._processes.run([*self.enter, *command])

    def ctr(self, *arguments: str) -> str:
        """On the kubelet's containers and images."""
        return self.run(["ctr", "--namespace=k8s.io", *arguments])

    def pull(self, image: str) -> None:
        self.ctr("images", "pull", f"--hosts-dir={self._folder / 'registries'}", image)
