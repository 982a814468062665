"""How long a function's pod takes to start, on a throwaway cluster."""

import os
import re
import socket
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.kubernetes import control, registry
from offpath.kubernetes.cluster import TIME_LIMIT_S, Cluster
from offpath.kubernetes.control import PODS
from offpath.kubernetes.node import DPU_SUFFIX, Node
from offpath.provision.kubernetes import programs
from offpath.provision.kubernetes.oci import Image, Layer
from offpath.targets import Target

PORT = 7000
#: Folders of the standard library that slim images do without.
LEFT_OUT = r"\w+-packages|config-.*|test|__pycache__"
#: The function calls the clock as its first act, so no polling blurs or disturbs a start.
SOURCE = f"import socket\nsocket.create_connection(({control.ADDRESS!r}, {PORT})).close()\n"


def _python() -> dict[str, Path]:
    """The files of an image with this machine's Python and its standard library."""
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    files = {"/usr/bin/python3": program} | programs.libraries([program], "amd64")
    for folder, subfolders, names in os.walk(library):
        subfolders[:] = [it for it in subfolders if not re.fullmatch(LEFT_OUT, it)]
        inside = Path("/usr/lib", Path(folder).relative_to(library.parent))
        files |= {str(inside / it): Path(folder, it).resolve() for it in names}
    return {name: path for name, path in files.items() if path.is_file()}


class Functions:
    """Python functions. Each has an image of one layer of its own, cached on one worker."""

    def __init__(self, cluster: Cluster, clock: socket.socket, homes: Mapping[str, str]) -> None:
        self._cluster, self._clock, self._homes, self._starts = cluster, clock, homes, 0
        #: By function: its image's name and digest, and its layer's snapshot.
        self._images: dict[str, tuple[str, str, str]] = {}
        runtime = _python()
        with tempfile.NamedTemporaryFile() as source:
            for function, home in homes.items():
                Path(source.name).write_text(f"# {function}\n{SOURCE}")
                layer = Layer(runtime | {"/function.py": Path(source.name)})
                command = ["python3", "/function.py"]
                image = Image(f"{registry.NAME}/{function}:1", {"amd64": [layer]}, command)
                cluster.registry.push(image)
                cluster.nodes[home].pull(image.name)
                self._images[function] = (
                    image.name,
                    image.manifests[-1].digest,
                    layer.unpacked_digest,
                )
                self._bytes = len(layer.blob.content)

    def are_reported(self) -> bool:
        reports = self._cluster.api.text("GET", "/api/v1/nodes")
        return all(f'"{name}"' in reports for name, _, _ in self._images.values())

    def start(self, function: str, **spec: str) -> dict[str, float]:
        """Runs one pod with `spec`, and leaves every cache as it was."""
        api, self._starts = self._cluster.api, self._starts + 1
        name, container = (
            f"start-{self._starts}",
            {"name": "function", "image": self._images[function][0]},
        )
        fixed = {
            "containers": [container],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
        }
        began = time.monotonic()
        api.call("POST", PODS, {"metadata": {"name": name}, "spec": fixed | spec})
        try:
            self._clock.accept()[0].close()
        except TimeoutError:
            status = api.call("GET", f"{PODS}/{name}")["status"]
            raise OffpathError(f"{function} did not start in {TIME_LIMIT_S} s: {status}") from None
        seconds = time.monotonic() - began

        gone = api.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        node = self._cluster.nodes[gone["spec"]["nodeName"]]
        self._cluster.await_(f"{name} has ended", lambda: not node.ctr("tasks", "list", "--quiet"))
        if was_pulled := node.name != self._homes[function]:
            self._evict(function, node)
        return {
            "start_ms": 1000 * seconds,
            "pulled": int(was_pulled),
            "image_mb": self._bytes / 1e6,
        }

    def _evict(self, function: str, node: Node) -> None:
        name, digest, snapshot = self._images[function]

        def is_unused() -> bool:
            ended = node.ctr("containers", "list", "--quiet", f'image=="{name}"').split()
            for container in ended:
                # The kubelet removes it too, but may take a minute.
                with suppress(OffpathError):
                    node.ctr("containers", "delete", container)
            return not ended

        self._cluster.await_("its container is gone", is_unused)
        rows = [row.split() for row in node.ctr("images", "list").splitlines()]
        node.ctr("images", "remove", "--sync", *(row[0] for row in rows if digest in row))
        # While its files are there, the next pull would fetch nothing.
        self._cluster.await_(
            "its layer is gone", lambda: snapshot not in node.ctr("snapshots", "list")
        )


def worker(number: int) -> str:
    return f"worker{number}"


@contextmanager
def deploy(target: Target, workers: int, homes: Mapping[str, str]) -> Iterator[Functions]:
    """`homes` gives each function's worker. The first worker has a DPU, for the extender."""
    nodes = [*map(worker, range(workers)), worker(0) + DPU_SUFFIX]
    with (
        Cluster(target.logs, nodes) as cluster,
        cluster.network.inside(lambda: socket.create_server((control.ADDRESS, PORT))) as clock,
    ):
        clock.settimeout(TIME_LIMIT_S)
        cluster.boot()
        functions = Functions(cluster, clock, homes)
        cluster.join()
        cluster.install(["extender"])
        cluster.await_("both schedulers can know every cache", functions.are_reported)
        yield functions
