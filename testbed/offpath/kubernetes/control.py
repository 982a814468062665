"""The throwaway cluster's control plane, and a client of its API server."""

import json
import secrets
import ssl
from contextlib import suppress
from typing import Any

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.processes import Processes
from offpath.kubernetes.network import Network

#: On the nodes' switch.
ADDRESS = "10.99.0.1"
#: The first of the Services' addresses. The server has it itself, as there is no kube-proxy.
SERVICE_ADDRESS = "10.43.0.1"
PORT = 443
PODS = "/api/v1/namespaces/default/pods"
#: How long a silent node counts as ready. A much shorter time would fail nodes on a busy machine.
NODE_GRACE_S = 20
CONTROLLERS = [
    "daemonset",
    "deployment",
    "endpoint",
    "endpointslice",
    "garbagecollector",
    "job",
    "nodelifecycle",
    "replicaset",
    "root-ca-cert-publisher",
    "serviceaccount",
]


def flags(**values: object) -> list[str]:
    return [f"--{key.replace('_', '-')}={value}" for key, value in values.items()]


class ControlPlane:
    def __init__(self, processes: Processes, network: Network, nodes: list[str]) -> None:
        self._processes, self._network = processes, network
        self._key, self._certificate = processes.scratch / "key.pem", processes.scratch / "ca.pem"
        names = f"subjectAltName=IP:{ADDRESS},IP:{SERVICE_ADDRESS}"
        request = ["openssl", "req", "-x509", "-nodes", "-days", "30", "-subj", "/CN=offpath"]
        request += ["-addext", "basicConstraints=critical,CA:FALSE", "-addext", names]
        request += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        processes.run([*request, "-keyout", str(self._key), "-out", str(self._certificate)])
        self._tls = ssl.create_default_context(cafile=self._certificate)
        self._groups = {"admin": "system:masters"}
        self._groups |= {f"system:node:{node}": "system:nodes" for node in nodes}
        self._tokens = {user: secrets.token_hex(16) for user in self._groups}
        self.admin = self.kubeconfig("admin")
        #: Runs kubectl as the cluster's administrator.
        self.kubectl = [*network.prefix, "kubectl", "--kubeconfig", self.admin]
        self.kubectl += flags(cache_dir=processes.scratch / "kubectl")

    def kubeconfig(self, user: str) -> str:
        server = {"server": f"https://{ADDRESS}", "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": self._tokens[user]}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        return self._processes.write(f"{user.replace(':', '-')}.kubeconfig", json.dumps(config))

    def _start(self, name: str, program: str, **options: object) -> None:
        self._processes.start(name, [*self._network.prefix, program, *flags(**options)])

    def start_server(self) -> None:
        self._start("etcd", "etcd", data_dir="etcd", unsafe_no_fsync="true")
        rows = [f"{self._tokens[it]},{it},{it},{group}\n" for it, group in self._groups.items()]
        self._start(
            "kube-apiserver",
            "kube-apiserver",
            etcd_servers="http://127.0.0.1:2379",
            advertise_address=ADDRESS,
            secure_port=PORT,
            tls_cert_file=self._certificate,
            tls_private_key_file=self._key,
            token_auth_file=self._processes.write("tokens.csv", "".join(rows)),
            authorization_mode="Node,RBAC",
            enable_admission_plugins="NodeRestriction",
            service_account_issuer=f"https://{ADDRESS}",
            service_account_key_file=self._certificate,
            service_account_signing_key_file=self._key,
            service_cluster_ip_range=f"{SERVICE_ADDRESS}/16",
            kubelet_preferred_address_types="InternalIP",
            # It then calls a webhook at its pod's address.
            enable_aggregator_routing="true",
            allow_privileged="true",
        )

    def await_server(self) -> None:
        def is_ready() -> bool:
            with suppress(OSError, OffpathError):
                return bool(self.text("GET", "/readyz"))
            return False

        self._processes.await_("kube-apiserver", "get ready", is_ready)

    def start_controllers(self) -> None:
        self._start(
            "kube-controller-manager",
            "kube-controller-manager",
            kubeconfig=self.admin,
            leader_elect="false",
            secure_port=0,
            controllers=",".join(CONTROLLERS),
            root_ca_file=self._certificate,
            node_monitor_period="1s",
            node_monitor_grace_period=f"{NODE_GRACE_S}s",
        )

    def start_scheduler(self, name: str, extender: str | None = None) -> None:
        """One for the pods with this `schedulerName`. `extender` is its node's address."""
        config = (installation.root() / "kubernetes/scheduler/config.yaml").read_text()
        config = config.replace("KUBECONFIG", self.admin)
        if extender:
            config = config.replace("DPU_ADDRESS", extender)
            # On a busy machine a late answer must not pass for none.
            config = config.replace("httpTimeout: 1s", "httpTimeout: 20s")
        else:
            config = config.partition("extenders:")[0]
        config += f"profiles: [{{schedulerName: {name}}}]\nleaderElection: {{leaderElect: false}}\n"
        file = self._processes.write(f"{name}.yaml", config)
        self._start(name, "kube-scheduler", config=file, secure_port=0)

    def text(self, method: str, path: str, body: object = None) -> str:
        """A `PATCH` is a strategic merge. Raises the server's message if it refuses."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {self._tokens['admin']}",
            "Content-Type": f"application/{kind}",
        }
        sent = None if body is None else json.dumps(body).encode()
        response, got = self._network.request(
            (ADDRESS, PORT), method, path, sent, headers, self._tls
        )
        text = got.decode(errors="replace")
        if response.status < 300:
            return text
        raise OffpathError(json.loads(text)["message"] if text.startswith("{") else text)

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        answer: dict[str, Any] = json.loads(self.text(method, path, body))
        return answer

    def pods(self, namespace: str = "default", query: str = "") -> list[dict[str, Any]]:
        return list(self.call("GET", f"/api/v1/namespaces/{namespace}/pods?{query}")["items"])

    def run_kubectl(self, *arguments: str) -> str:
        return self._processes.run([*self.kubectl, *arguments])


def is_ready(pod_or_node: dict[str, Any]) -> bool:
    conditions = pod_or_node["status"].get("conditions", [])
    return any(it["type"] == "Ready" and it["status"] == "True" for it in conditions)
