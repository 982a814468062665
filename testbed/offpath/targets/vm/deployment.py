"""One app on the cluster: a part of it, `offpathd up --site`, in each guest."""

import json
import secrets
import shutil
from contextlib import ExitStack, closing
from copy import deepcopy
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.apps import Manifest, as_toml, check
from offpath.errors import OffpathError
from offpath.lambdas import compiler
from offpath.targets import parts
from offpath.targets.relay import Relay
from offpath.targets.spread import SpreadApp
from offpath.targets.target import Place
from offpath.targets.vm import placement
from offpath.targets.vm.cluster import OUTSIDE_ADDRESS, Cluster, fabric_address, link_address
from offpath.targets.vm.job import Job
from offpath.targets.vm.windows import Window

Site = dict[str, Any]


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
        try:
            #: What each part is told, which holds the cluster key.
            self.sites = self._draw_sites()
        except BaseException:
            self.stop()
            raise

    @property
    def jobs(self) -> list[Job]:
        return list(self.parts.values())

    def _adapt(self, manifest: Manifest) -> Manifest:
        """A DPU guest has no compiler and sees no app's folder, so its lambdas are built here."""
        manifest = deepcopy(placement.adapt(manifest))
        for function in placement.lambdas(manifest):
            if not (installation.binaries("arm64") / "offpath-lambda").exists():
                raise OffpathError("lambdas are not built for arm64; run `ci/setup dpu-lambdas`")
            source = Path(function["directory"], function["lambda"])
            program = self._cluster.scratch / f"{secrets.token_hex(8)}.wasm"
            if source.suffix.lower() == ".c":
                compiler.build([source], program)
            else:
                shutil.copyfile(source, program)
            function["lambda"] = str(program)
        return manifest

    def _draw_sites(self) -> dict[Place | None, Site]:
        cluster, nodes = self._cluster, dict[str, dict[str, str]]()
        common = {"key": secrets.token_hex(32), "nodes": nodes}
        sites: dict[Place | None, Site] = {}
        for index, node in enumerate(self._manifest["nodes"]):
            host, dpu = Place(index), Place(index, "dpu")
            nodes[node] = {
                "agent": f"{link_address(host)}:{cluster.new_port()}",
                "engine": f"{link_address(dpu)}:{cluster.new_port()}",
                "fabric": f"{fabric_address(dpu)}:{cluster.new_port()}",
            }
            if any(it["node"] == node for it in placement.lambdas(self._manifest)):
                nodes[node]["lambdas"] = f"{fabric_address(dpu)}:{cluster.new_port()}"
            devices = {}
            pools = placement.pools(self._manifest, node)
            for tenant in sorted(pools, key=pools.__getitem__, reverse=True):
                window = cluster.take_window(index, tenant, pools[tenant])
                self.windows[index, tenant], devices[tenant] = window, window.device
            for place in (host, dpu):
                sites[place] = {**common, "role": place.side, "node": node, "windows": devices}
        if self._gateway_node == placement.INGRESS:
            sites[None] = {**common, "role": "ingress"}
        return sites

    def _write_manifest(self) -> None:
        self._file.write_text(as_toml(self._manifest), encoding="utf-8")

    def start(self) -> None:
        self._write_manifest()
        guests = {place: self._cluster.guest(place) for place in self.sites}
        for place, guest in guests.items():
            site = self.sites[place]
            command = ["offpathd", "up", str(self._file), "--site", "-"]
            if site["role"] != "dpu" and site.get("node", placement.INGRESS) == self._gateway_node:
                port = self._cluster.new_port()
                command += ["--listen", f"{OUTSIDE_ADDRESS}:{port}"]
                guest.forward(self._listen, port)
                self._cleanup.callback(guest.stop_forwarding, self._listen)
            log = self._cluster.logs / f"{self.name}@{guest.name}.log"
            self.parts[place] = Job(
                guest, command, log, secret=json.dumps(site), is_service=site["role"] != "host"
            )
        self.metrics = self._cleanup.enter_context(closing(Relay(self.name, self.askers)))

    def stop(self) -> None:
        self._cleanup.close()
        # The gateway first and the engines last, so that few see a peer die.
        for role in ("ingress", "host", "dpu"):
            for place, part in self.parts.items():
                if self.sites[place]["role"] == role:
                    part.stop()
        while self.windows:
            self.windows.popitem()[1].tenant = None

    def _change(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._write_manifest()

    def reload(self, file: Path) -> None:
        old = self._manifest
        self._change(self._adapt(check(file)))
        parts.reload(self.askers, undo=lambda: self._change(old))

    def set_weight(self, tenant: str, weight: int) -> None:
        super().set_weight(tenant, weight)
        # A guest that reboots reads the manifest again.
        self._manifest["tenants"][tenant.strip().lower()]["weight"] = weight
        self._write_manifest()
