"""How long a function's pod takes to start."""

import json
import math
import os
import re
import secrets
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from offpath.base.errors import OffpathError
from offpath.kubernetes.cluster import POLL_S, TIME_LIMIT_S
from offpath.kubernetes.control import PODS
from offpath.provision.kubernetes import programs
from offpath.provision.kubernetes.oci import Image, Layer

from .pod_sites import Pod, Site

#: Folders of the standard library that slim images do without.
LEFT_OUT = r"\w+-packages|config-.*|test|__pycache__"
#: The function calls the clock as its first act, so no polling blurs or disturbs a start.
SOURCE = "# {name}\nimport socket\nsocket.create_connection({clock!r}).close()\n"


def _python() -> dict[str, Path]:
    """The files of an image with this machine's Python and its standard library."""
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    files = {"/usr/bin/python3": program} | programs.libraries([program], "amd64")
    for folder, subfolders, names in os.walk(library):
        subfolders[:] = [it for it in subfolders if not re.fullmatch(LEFT_OUT, it)]
        inside = Path("/usr/lib", Path(folder).relative_to(library.parent))
        files |= {str(inside / it): Path(folder, it).resolve() for it in names}
    return {name: path for name, path in files.items() if path.is_file()}


def _await(what: str, is_so: Callable[[], bool]) -> None:
    give_up = time.monotonic() + TIME_LIMIT_S
    while not is_so():
        if time.monotonic() > give_up:
            raise OffpathError(f"it took over {TIME_LIMIT_S} s until {what}")
        time.sleep(POLL_S)


class Functions:
    """Python functions. Each has an image of one layer of its own, cached on one worker."""

    def __init__(self, site: Site, homes: Mapping[str, str]) -> None:
        self._site, self._homes, self._starts = site, homes, 0
        # A cluster that outlives the run must know nothing of these from an earlier one.
        self._prefix, runtime = f"offpath-{secrets.token_hex(4)}", _python()
        self._images: dict[str, Image] = {}
        self._layers: dict[str, Layer] = {}
        with tempfile.NamedTemporaryFile() as source:
            for function in homes:
                name = f"{site.registry}/{self._prefix}-{function}:1"
                Path(source.name).write_text(SOURCE.format(name=name, clock=site.clock))
                own = self._layers[function] = Layer(runtime | {"/function.py": Path(source.name)})
                self._images[function] = Image(name, {"amd64": [own]}, ["python3", "/function.py"])

    @contextmanager
    def provided(self) -> Iterator[None]:
        site, images = self._site, self._images

        def are_reported() -> bool:
            reports = json.dumps(site.call("GET", "/api/v1/nodes"))
            return all(f'"{it.name}"' in reports for it in images.values())

        try:
            site.provide({images[function]: home for function, home in self._homes.items()})
            _await("both schedulers can know every cache", are_reported)
            yield
        finally:
            with suppress(OffpathError):
                for node in site.workers:
                    self._remove(node, *images)

    def start(self, function: str, node: str | None, with_extender: bool) -> dict[str, float]:
        """Runs one pod, on `node` or where a scheduler puts it. Every cache stays as it was."""
        site, self._starts = self._site, self._starts + 1
        name = f"{self._prefix}-{self._starts}"
        spec = {
            "containers": [{"name": "function", "image": self._images[function].name}],
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
        }
        pod: Pod = {"metadata": {"name": name}, "spec": spec}
        if node:
            pod["spec"]["nodeName"] = node
        else:
            site.leave_to_scheduler(pod, with_extender)
        try:
            seconds = site.create(pod)
        finally:
            gone = site.call("DELETE", f"{PODS}/{name}", {"gracePeriodSeconds": 0})
        if math.isinf(seconds):
            raise OffpathError(f"{function} did not start in {TIME_LIMIT_S} s: {gone['status']}")

        host = gone["spec"]["nodeName"]
        own = self._containers(host, f'labels."io.kubernetes.pod.name"=={name}')
        _await(f"{name} has ended", lambda: own.isdisjoint(site.ctr(host, "tasks", "ls").split()))
        if was_pulled := host != self._homes[function]:
            self._evict(function, host)
        return {
            "start_ms": 1000 * seconds,
            "pulled": int(was_pulled),
            "image_mb": len(self._layers[function].blob.content) / 1e6,
        }

    def _containers(self, node: str, which: str) -> set[str]:
        return set(self._site.ctr(node, "containers", "list", "--quiet", which).split())

    def _remove(self, node: str, *functions: str) -> None:
        digests = {self._images[it].manifests[-1].digest for it in functions}
        rows = [row.split() for row in self._site.ctr(node, "images", "list").splitlines()]
        if names := [row[0] for row in rows if not digests.isdisjoint(row)]:
            self._site.ctr(node, "images", "remove", "--sync", *names)

    def _evict(self, function: str, node: str) -> None:
        def is_unused() -> bool:
            ended = self._containers(node, f'image=="{self._images[function].name}"')
            for container in ended:
                # The kubelet removes it too, but may take a minute.
                with suppress(OffpathError):
                    self._site.ctr(node, "containers", "delete", container)
            return not ended

        _await("its container is gone", is_unused)
        self._remove(node, function)
        # While its files are there, the next pull would fetch nothing.
        snapshot = self._layers[function].unpacked_digest
        _await("its layer is gone", lambda: snapshot not in self._site.ctr(node, "snapshots", "ls"))
