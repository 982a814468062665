"""One app on the cluster: a part of it, `offpathd up --site`, in each guest."""

import json
import secrets
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from offpath.apps import Manifest, as_toml
from offpath.errors import OffpathError, UsageError
from offpath.targets.target import Place
from offpath.targets.vm import placement
from offpath.targets.vm.cluster import OUTSIDE_ADDRESS, Cluster, fabric_address, link_address
from offpath.targets.vm.job import Job, await_jobs
from offpath.targets.vm.metrics import Relay
from offpath.targets.vm.windows import Window

Site = dict[str, Any]

#: How long a guest gets to answer for its part. One that is rebooting does not.
ANSWER_S = 20.0
READY = ("offpath: serving", "offpath: running")


def _merged_pools(reports: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A host knows how many of a pool's buffers are taken, and its DPU how many are posted."""
    pools: dict[tuple[str, str], dict[str, Any]] = {}
    for pool in (pool for report in reports for pool in report["pools"]):
        merged = pools.setdefault((pool["node"], pool["tenant"]), pool)
        merged |= {key: value for key, value in pool.items() if value is not None}
        if merged["taken"] is not None and merged["posted"] is not None:
            merged["in_use"] = max(0, merged["taken"] - merged["posted"])
    return list(pools.values())


class Deployment:
    def __init__(self, cluster: Cluster, name: str, manifest: Manifest, listen: str) -> None:
        """Reserves what a checked `manifest` needs. Its gateway will answer at `listen`."""
        self._cluster, self._name, self._listen = cluster, name, listen
        self._manifest = placement.adapt(manifest)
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
            log = self._cluster.logs / f"{self._name}@{guest.name}.log"
            self.parts[place] = Job(
                guest, command, log, secret=json.dumps(site), is_service=site["role"] != "host"
            )

        parts = {part.guest.name: part for part in self.parts.values()}
        self.metrics = self._cleanup.enter_context(closing(Relay(self._name, parts)))

    def await_ready(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        def is_ready() -> bool:
            meanwhile()
            outputs = [part.output() for part in self.parts.values()]
            return all(any(line in output for line in READY) for output in outputs)

        await_jobs(self._name, list(self.parts.values()), "come up", is_ready)

    def stop(self) -> None:
        self._cleanup.close()
        # The gateway first and the engines last, so that few see a peer die.
        for role in ("ingress", "host", "dpu"):
            for place, part in self.parts.items():
                if self.sites[place]["role"] == role:
                    part.stop()
        while self.windows:
            self.windows.popitem()[1].tenant = None

    def _ask_all(self, *arguments: str) -> list[tuple[int, str]]:
        def ask(part: Job) -> tuple[int, str]:
            try:
                return part.beside(["offpathd", *arguments], ANSWER_S)
            except OffpathError:
                return 1, "the guest does not answer"

        with ThreadPoolExecutor(len(self.parts)) as threads:
            return list(threads.map(ask, self.parts.values()))

    def status(self) -> dict[str, Any]:
        """As `offpathd status`, over every guest that answers. A `pid` is that in its `guest`."""
        answers = zip(self.parts.values(), self._ask_all("status"), strict=True)
        reports = {part.guest.name: json.loads(text) for part, (code, text) in answers if code == 0}
        return {
            "url": self.url,
            "ready": sum(report["ready"] for report in reports.values()) == len(self.parts),
            "processes": [
                {**process, "guest": guest}
                for guest, report in reports.items()
                for process in report["processes"]
            ],
            "pools": _merged_pools(list(reports.values())),
            "gateway": next(filter(None, (report["gateway"] for report in reports.values())), None),
            "weights": {k: v for report in reports.values() for k, v in report["weights"].items()},
        }

    def reload(self, manifest: Manifest) -> None:
        """Changes to the routes of a checked `manifest`, or raises with the old ones in place."""
        old, self._manifest = self._manifest, placement.adapt(manifest)
        self._write_manifest()
        if failures := [answer for answer in self._ask_all("reload") if answer[0] != 0]:
            self._manifest = old
            self._write_manifest()
            self._ask_all("reload")
            code, text = failures[0]
            cause = text.removeprefix("offpath: ").strip()
            raise (UsageError if code == UsageError.exit_code else OffpathError)(cause)

    def set_weight(self, tenant: str, weight: int) -> None:
        answers = self._ask_all("weight", "--", tenant, str(weight))
        for code, text in answers:
            if code == UsageError.exit_code:
                raise UsageError(text.removeprefix("offpath: ").strip())
        for part, (code, text) in zip(self.parts.values(), answers, strict=True):
            if code != 0:
                cause = text.removeprefix("offpath: ").strip()
                raise OffpathError(f"{part.guest.name} kept the old weight ({cause}); try again")
        # A guest that reboots reads the manifest again.
        self._manifest["tenants"][tenant.strip().lower()]["weight"] = weight
        self._write_manifest()
