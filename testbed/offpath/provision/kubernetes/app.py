"""An Offpath app as Kubernetes objects: its daemons in DaemonSets, and a pod for each function."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path, PurePosixPath
from typing import Any

from offpath import apps
from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory, place
from offpath.provision.kubernetes import images

Object = dict[str, Any]

NAMESPACE = "offpath"
#: Where `offpath deploy` leaves it on every machine.
KEY = "/etc/offpath/secrets/cluster-key"
APP_LABEL = "app.kubernetes.io/part-of"
#: Each function's token is readable in /credentials, so that folder is closed to the node.
SUPERVISE = f"""\
chmod 700 /credentials && echo "$MACHINE" >/run/offpath/machine &&
exec offpathd up /app/app.toml --inventory /app/inventory.toml \
--machine-file /run/offpath/machine --key-file {KEY}"""
IS_READY = """offpathd status | grep -q '"ready": true'"""
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def _checked(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise UsageError(
            f"Kubernetes cannot name anything {name!r}, which takes at most 63 of a-z, 0-9 and `-`;"
            " give another --name, or rename the function"
        )
    return name


def _volumes(sources: Mapping[str, Object], read_only: Sequence[str]) -> tuple[Any, Any]:
    """A pod's volumes and its container's mounts, from the source for each path."""
    numbered = [(f"volume-{at}", path) for at, path in enumerate(sources)]
    return (
        [{"name": name, **sources[path]} for name, path in numbered],
        [{"name": it, "mountPath": path, "readOnly": path in read_only} for it, path in numbered],
    )


def _on_node(path: object, kind: str = "DirectoryOrCreate") -> Object:
    return {"hostPath": {"path": str(path), "type": kind}}


class App:
    def __init__(self, name: str, file: Path, inventory: Inventory, image: str) -> None:
        """`image` has the functions' programs, on top of ours."""
        self.name, self._image = _checked(name), image
        self._manifest = apps.check(file)
        if "cluster" in self._manifest:
            raise UsageError(f"{file} is an inventory, not an app's manifest")
        gateway, routes = self._manifest["gateway"], self._manifest["routes"]
        if gateway.get("tls") or gateway.get("fstack") or any(it.get("tokens") for it in routes):
            raise UsageError(
                f"{file} names files for `tls`, `tokens` or `fstack`, which do not reach a pod; "
                "leave those out, or use `offpath deploy --app`"
            )
        if any("lambda" in it for it in self._manifest["functions"].values()):
            raise UsageError(f"{file} has lambdas, which run in no pod; use `offpath deploy --app`")
        for function, spec in self._manifest["functions"].items():
            if spec["start"] != "process" or "scale" in spec or "handler" in spec:
                raise UsageError(
                    f"function {function} has `start`, `scale` or `handler`, but Kubernetes starts"
                    " its pods; give it `command` and `replicas`, or use `offpath deploy --app`"
                )
            if "nodes" in spec:
                raise UsageError(
                    f"function {function} has `nodes`, but its pods go on one;"
                    " give it `node`, or use `offpath deploy --app`"
                )
        self._placement = place(file, inventory.file)
        self._credentials = PurePosixPath("/run/offpath-credentials", name)
        # The supervisor runs only our own stand-ins. Pods keep the real functions apart.
        lent = deepcopy(self._manifest)
        lent["tenants_trust_each_other"] = True
        for function, spec in lent["functions"].items():
            command = ["offpath-k8s", "lend-credential", f"/credentials/{function}"]
            spec |= {"command": command, "directory": "/", "env": {}}
        self._files = {"app.toml": apps.as_toml(lent), "inventory.toml": inventory.as_toml()}

    def objects(self) -> Iterator[Object]:
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": self._metadata(self.name)}
        yield head | {"data": self._files}
        nodes, gateway = self._placement["nodes"].values(), self._placement["gateway"]
        hosts = [node["host"] for node in nodes]
        machines = {
            "worker": [node["host"] for node in nodes if not node["dpu"]],
            "agent": [node["host"] for node in nodes if node["dpu"]],
            "engine": [node["dpu"] for node in nodes if node["dpu"]],
            "gateway": [gateway["machine"]] if gateway and gateway["machine"] not in hosts else [],
        }
        functions = {it.replace("_", "-") for it in self._manifest["functions"]}
        if len(functions) < len(self._manifest["functions"]):
            raise UsageError("two functions' names differ only in `_` and `-`; rename one")
        yield from (self._daemons(role, own) for role, own in machines.items() if own)
        yield from map(self._function, self._manifest["functions"])

    def _metadata(self, name: str) -> Object:
        return {"name": _checked(name), "namespace": NAMESPACE, "labels": {APP_LABEL: self.name}}

    def _workload(self, kind: str, name: str, machines: Sequence[str], pod: Object) -> Object:
        labels = {APP_LABEL: self.name, "app.kubernetes.io/name": name}
        # A function may have a daemon's name.
        labels["app.kubernetes.io/component"] = "daemon" if kind == "DaemonSet" else "function"
        terms = [
            {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [machine]}]}
            for machine in machines
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        pod |= {
            "affinity": {"nodeAffinity": required},
            "tolerations": [{"key": "offpath/dpu", "operator": "Exists"}],
            # The fabric is on the node's ports, and an agent's socket is in its network namespace.
            "hostNetwork": True,
            "automountServiceAccountToken": False,
        }
        # All parts must have the same files, so a change to them replaces every pod.
        version = hashlib.sha256("".join(self._files.values()).encode()).hexdigest()
        metadata = {"labels": labels, "annotations": {"offpath/files": version}}
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": metadata, "spec": pod},
        }
        metadata = self._metadata(name)
        return {"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec}

    def _daemons(self, role: str, machines: Sequence[str]) -> Object:
        nodes = self._placement["nodes"].values()
        windows = {PurePosixPath(it).parent for node in nodes for it in node["windows"].values()}
        windows = windows if role in {"agent", "engine"} else set()
        sources: dict[str, Object] = {
            "/app": {"configMap": {"name": self.name}},
            "/run/offpath": {"emptyDir": {}},
            "/credentials": _on_node(self._credentials),
            KEY: _on_node(KEY, "File"),
            **{str(folder): _on_node(folder, "Directory") for folder in sorted(windows)},
        }
        volumes, mounts = _volumes(sources, read_only=["/app", KEY])
        network = self._placement["network"]
        needs_devices = windows or network["fabric"] != "tcp" or network["channel"] == "sk-msg"
        # For a gateway on port 80. Functions run elsewhere.
        capabilities = {"capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]}}
        container = {
            "name": role,
            "image": images.NAME,
            "command": ["busybox", "sh", "-c", SUPERVISE],
            "env": [
                {"name": "MACHINE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
                {"name": "OFFPATH_STATE_DIR", "value": "/run/offpath/state"},
            ],
            "readinessProbe": {
                "exec": {"command": ["busybox", "sh", "-c", IS_READY]},
                "periodSeconds": 5,
                "timeoutSeconds": 10,
            },
            "securityContext": {"privileged": True}
            if needs_devices
            else UNPRIVILEGED | capabilities,
            "volumeMounts": mounts,
        }
        pod = {"containers": [container], "volumes": volumes}
        daemons = self._workload("DaemonSet", f"{self.name}-{role}", machines, pod)
        # A part is not ready while its peers have other files, so none waits for another.
        daemons["spec"]["updateStrategy"] = {"rollingUpdate": {"maxUnavailable": "100%"}}
        return daemons

    def _function(self, name: str) -> Object:
        spec = self._manifest["functions"][name]
        volumes, mounts = _volumes(
            {"/credential": _on_node(self._credentials / name)}, read_only=["/credential"]
        )
        # The kubelet would expand a `$(NAME)`.
        words = [word.replace("$", "$$") for word in spec["command"]]
        container = {
            "name": "function",
            "image": self._image,
            "command": ["offpath-k8s", "take-credential", "/credential", "--", *words],
            "env": [{"name": k, "value": v.replace("$", "$$")} for k, v in spec["env"].items()],
            "securityContext": UNPRIVILEGED | {"runAsUser": 65534, "runAsGroup": 65534},
            "volumeMounts": mounts,
        }
        # As its namespace's first process it would ignore SIGTERM.
        pod = {"containers": [container], "volumes": volumes, "shareProcessNamespace": True}
        host = self._placement["nodes"][spec["node"]]["host"]
        functions = self._workload(
            "Deployment", f"{self.name}-{name.replace('_', '-')}", [host], pod
        )
        functions["spec"]["replicas"] = spec["replicas"]
        return functions
