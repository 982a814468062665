"""The Kubernetes that an inventory's machines already run, as an experiment uses it."""

import inspect
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from offpath.base.errors import OffpathError
from offpath.base.ssh import Login
from offpath.kubernetes import errands
from offpath.kubernetes.control import is_ready
from offpath.provision.kubernetes.app import NAMESPACE
from offpath.provision.kubernetes.oci import Image
from offpath.targets import Place, Unsupported
from offpath.targets.inventory import Remote
from offpath.targets.inventory.link import Link
from offpath.targets.jobs import await_output

#: k3s has kubectl and ctr inside it, and knows where their sockets are.
WITH_K3S = ["sh", "-c", 'exec $(command -v k3s) "$@"', "-"]
EXTENDER = "labelSelector=app.kubernetes.io/name=offpath-extender"
CURE = "build the images with k3s, or leave `--target` out to use a throwaway cluster"


class Deployed:
    def __init__(self, target: Remote, cleanup: ExitStack) -> None:
        """`cleanup` ends what it starts on the control node."""
        inventory, self._target = target.inventory, target
        if not (controls := inventory.with_role("control")):
            raise Unsupported(f"it needs Kubernetes, and no node has the role `control`; {CURE}")
        # That node may be none of the session's, so it gets a connection and a folder of its own.
        self._folder = f"{target.own_folder}-control"
        link = Link(Login(inventory, controls[0]), self._folder)
        self._link = cleanup.enter_context(closing(link))
        self._errand = ["python3", link.call("write", "errands.py", inspect.getsource(errands))]
        self._socket = f"{self._folder}/api"
        proxy = [*WITH_K3S, "kubectl", "proxy", f"--unix-socket={self._socket}"]
        try:
            await_output("kubectl", [link.start(proxy, target.logs / "kubectl.log")], "(serve on)")
            nodes = self.call("GET", "/api/v1/nodes")["items"]
        except OffpathError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Unsupported(f"it needs Kubernetes on {link.name} ({cause}); {CURE}") from error
        target.machines.add(link.name)
        ready = {it["metadata"]["name"]: it["status"] for it in nodes if is_ready(it)}
        workers = enumerate(inventory.with_role("worker"))
        self._places = {it.name: Place(number) for number, it in workers if it.name in ready}
        #: Those that are ready nodes.
        self.workers = list(self._places)
        #: Where pods and nodes reach the control node.
        self.ip = inventory.k3s_address(controls[0]) or ""
        self._registry_port, self.clock_port = target.session.reserve_ports(2)
        #: What the name of a published image begins with.
        self.registry = f"localhost:{self._registry_port}"

    def extender_node(self) -> str | None:
        pods = self.call("GET", f"/api/v1/namespaces/{NAMESPACE}/pods?{EXTENDER}")["items"]
        return next((it["spec"]["nodeName"] for it in pods if is_ready(it)), None)

    def _run(self, method: str, path: str, body: object, *clock: str) -> str:
        sent = "" if body is None else json.dumps(body)
        command = [*self._errand, "call", self._socket, method, path, sent, *clock]
        return str(self._link.call("run", command))

    def call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        return dict(json.loads(self._run(method, path, body)))

    def time(self, method: str, path: str, body: object) -> float:
        """Seconds from that request until a connection to the clock's port, or infinity."""
        return float(self._run(method, path, body, self.ip, str(self.clock_port)))

    def ctr(self, node: str, *arguments: str) -> str:
        command = [*WITH_K3S, "ctr", "--namespace=k8s.io", *arguments]
        return self._target.run(command, place=self._places[node])

    def publish(self, images: Sequence[Image]) -> None:
        """Serves them from the control node, to every worker. Call it once."""
        entries = {}
        for image in images:
            repository, _, tag = image.name.removeprefix(f"{self.registry}/").rpartition(":")
            entries[f"/v2/{repository}/manifests/{tag}"] = image.manifests[-1].descriptor()
            for kind, blobs in {"manifests": image.manifests, "blobs": image.blobs}.items():
                for blob in blobs:
                    self._link.upload(blob.digest, blob.content)
                    entries[f"/v2/{repository}/{kind}/{blob.digest}"] = blob.descriptor()
        self._link.call("write", "images.json", json.dumps(entries))
        port, logs = str(self._registry_port), self._target.logs
        registry = [*self._errand, "registry", self.ip, port, self._folder]
        self._link.start(registry, logs / "registry.log", f"{self.ip}:{port}")
        script = self._target.write("errands.py", inspect.getsource(errands))
        signpost = ["python3", script, "signpost", port, f"http://{self.ip}:{port}"]
        for node, place in self._places.items():
            self._target.start(f"signpost@{node}", signpost, f"127.0.0.1:{port}", place)
