"""One app on the cluster: a part of it, `offpathd up --inventory`, in each guest."""

import secrets
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path

from offpath import installation
from offpath.apps import Manifest, as_toml, check
from offpath.base import lambda_compiler, parts
from offpath.base.errors import OffpathError
from offpath.targets.spread import SpreadApp
from offpath.targets.target import Place
from offpath.targets.vm import placement
from offpath.targets.vm.cluster import OUTSIDE_ADDRESS, Cluster
from offpath.targets.vm.job import Job
from offpath.targets.vm.windows import Window


class Deployment(SpreadApp):
    label = "guest"

    def __init__(self, cluster: Cluster, name: str, manifest: Manifest, listen: str) -> None:
        """Reserves what a checked `manifest` needs. Its gateway will answer at `listen`."""
        self._cluster, self.name, self._listen = cluster, name, listen
        self._manifest = self._adapt(manifest)
        self._file = cluster.scratch / f"{name}.toml"
        self._gateway_node = placement.gateway_node(manifest)
        self.url = f"http://{listen}" if self._gateway_node else None
        self.parts: dict[Place | None, Job] = {}
        #: By worker and tenant.
        self.windows: dict[tuple[int, str], Window] = {}
        self._cleanup = ExitStack()
        if len(manifest["nodes"]) > cluster.workers:
            raise OffpathError(
                f"{name} has {len(manifest['nodes'])} workers, but the vm target has"
                f" {cluster.workers} for experiments; use fewer `nodes`"
            )
        places: list[Place | None] = [None] * (self._gateway_node == placement.INGRESS)
        for node in range(len(manifest["nodes"])):
            places += [Place(node), Place(node, "dpu")]
        #: The cluster key that each part gets.
        self.keys = dict.fromkeys(places, secrets.token_hex(32))
        self._inventory = cluster.scratch / f"{name}.inventory.toml"
        self._write_manifest()
        try:
            pools = placement.pools(self._file, self._manifest)
            devices = [self._take_windows(*it) for it in enumerate(pools)]
            self._inventory.write_text(placement.inventory(devices, cluster.new_port(4)))
        except BaseException:
            self.stop()
            raise

    @property
    def jobs(self) -> list[Job]:
        return list(self.parts.values())

    def _adapt(self, manifest: Manifest) -> Manifest:
        """A DPU guest has no compiler and sees no app's folder, so its lambdas are built here."""
        manifest = deepcopy(manifest)
        for function in placement.lambdas(manifest):
            if not (installation.binaries("arm64") / "offpath-lambda").exists():
                raise OffpathError(
                    "lambdas are not built for arm64; run `offpath setup dpu-lambdas`"
                )
            source = Path(function["directory"], function["lambda"])
            program = self._cluster.scratch / f"{secrets.token_hex(8)}.wasm"
            if source.suffix.lower() == ".c":
                lambda_compiler.build([source], program)
            else:
                shutil.copyfile(source, program)
            function["lambda"] = str(program)
        return manifest

    def _take_windows(self, node: int, pools: dict[str, int]) -> list[str]:
        for tenant in sorted(pools, key=pools.__getitem__, reverse=True):
            self.windows[node, tenant] = self._cluster.take_window(node, tenant, pools[tenant])
        return [self.windows[node, tenant].device for tenant in pools]

    def _write_manifest(self) -> None:
        self._file.write_text(as_toml(self._manifest), encoding="utf-8")

    def start(self) -> None:
        nodes = self._manifest["nodes"]
        gateway = Place(nodes.index(self._gateway_node)) if self._gateway_node in nodes else None
        guests = {place: self._cluster.guest(place) for place in self.keys}
        for place, guest in guests.items():
            name = self._cluster.scratch / placement.machine_name(place)
            name.write_text(name.name)
            command = ["offpathd", "up", str(self._file), f"--inventory={self._inventory}"]
            command += [f"--machine-file={name}", "--key-file=-", "--metrics=127.0.0.1:0"]
            if self._gateway_node and place == gateway:
                port = self._cluster.new_port()
                command += ["--listen", f"{OUTSIDE_ADDRESS}:{port}"]
                guest.forward(self._listen, port)
                self._cleanup.callback(guest.stop_forwarding, self._listen)
            log = self._cluster.logs / f"{self.name}@{guest.name}.log"
            is_service = place is None or place.side == "dpu"
            job = Job(guest, command, log, secret=self.keys[place], is_service=is_service)
            self.parts[place] = job
        self.metrics = self._cleanup.enter_context(closing(self.relay(self._manifest)))

    def stop(self) -> None:
        self._cleanup.close()
        # The gateway first and the engines last, so that few see a peer die.
        for role in ("ingress", "host", "dpu"):
            for place, part in self.parts.items():
                if (place.side if place else "ingress") == role:
                    part.stop()
        while self.windows:
            self.windows.popitem()[1].tenant = None

    def _change(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._write_manifest()

    def reload(self, file: Path, functions: Sequence[str] = ()) -> None:
        old = self._manifest
        self._change(self._adapt(check(file)))
        parts.reload(self.askers, lambda: self._change(old), functions)

    def set_weight(self, tenant: str, weight: int) -> None:
        super().set_weight(tenant, weight)
        # A guest that reboots reads the manifest again.
        self._manifest["tenants"][tenant.strip().lower()]["weight"] = weight
        self._write_manifest()
