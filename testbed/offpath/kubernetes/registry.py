"""A real registry for the throwaway cluster."""

import json
from urllib.parse import urlsplit

from offpath.base.errors import OffpathError
from offpath.base.processes import Processes
from offpath.kubernetes.network import Network
from offpath.provision.kubernetes.oci import Blob, Image

#: Nodes ask this registry for the images of that name, and can reach no other.
NAME = "localhost"


class Registry:
    def __init__(self, processes: Processes, network: Network, ip: str) -> None:
        self._network, self._address, self.url = network, (ip, 5000), f"http://{ip}:5000"
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(processes.scratch / "registry")}},
            "http": {"addr": f"{ip}:5000"},
        }
        file = processes.write("registry.json", json.dumps(config))
        processes.start("registry", [*network.prefix, "docker-registry", "serve", file])
        processes.await_("registry", "listen", lambda: network.accepts(*self._address))

    def _send(self, method: str, path: str, blob: Blob) -> str:
        """Returns the answer's `Location`."""
        headers = {"Content-Type": blob.media_type}
        response, body = self._network.request(self._address, method, path, blob.content, headers)
        if response.status >= 300:
            raise OffpathError(f"the registry refused {path}: {body.decode(errors='replace')}")
        return response.getheader("Location", "")

    def push(self, image: Image) -> None:
        repository, _, tag = image.name.removeprefix(f"{NAME}/").rpartition(":")
        for blob in image.blobs:
            opened = self._send("POST", f"/v2/{repository}/blobs/uploads/", Blob("text/plain", b""))
            upload, raw = urlsplit(opened), Blob("application/octet-stream", blob.content)
            self._send("PUT", f"{upload.path}?{upload.query}&digest={blob.digest}", raw)
        for manifest in image.manifests:
            version = tag if manifest is image.manifests[-1] else manifest.digest
            self._send("PUT", f"/v2/{repository}/manifests/{version}", manifest)
