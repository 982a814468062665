"""What only some images run."""

import configparser
import io
import json
import tempfile
import tomllib
from collections.abc import Callable
from pathlib import Path

from offpath import installation
from offpath.base import inbox
from offpath.base.inventory import Inventory, host_and_port
from offpath.provision.image import k3s, payload
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree

DASHBOARDS = "usr/share/offpath/dashboards"
_PLACES = {
    "": "usr/bin/",
    ".conf": f"{payload.UNITS}/offpath.service.d/",
    ".link": "usr/lib/systemd/network/",
    ".network": "usr/lib/systemd/network/",
    ".rules": "usr/lib/udev/rules.d/",
    ".service": f"{payload.UNITS}/",
}


def sources() -> Path:
    return installation.root() / "pkgs/debian"


def _add(tree: Tree, folder: Path, pattern: str = "*") -> None:
    for file in folder.glob(pattern):
        tree.copy(file, _PLACES[file.suffix])


def _prometheus(tree: Tree, inventory: Inventory | None) -> None:
    config = tomllib.loads((installation.root() / "dashboards/prometheus.toml").read_text())
    if inventory:
        serving = [it for it in inventory.machines.values() if it.serves]
        port, labels = inventory.cluster["metrics_port"], {"app": inventory.cluster["name"]}
        targets = [host_and_port(it.reachable_at, port) for it in serving]
        for job in config["scrape_configs"]:
            job["static_configs"] = [{"targets": targets, "labels": labels}]
    config["scrape_configs"].append(inbox.scrape_job())
    tree.copy(Path(inbox.__file__), "usr/share/offpath/inbox.py")
    controls = inventory.with_role("control") if inventory else []
    logins = {it.table["ssh_user"] or "root" for it in controls}
    tree.write("etc/offpath/inbox.env", f"USERS={' '.join(logins)}\n")
    tree.write("etc/prometheus/offpath.yml", json.dumps(config, indent=2))
    tree.overlay(sources() / "prometheus")
    tree.enable("offpath-inbox.service", "offpath-prometheus.service")
    tree.mask("prometheus.service")


def _grafana(tree: Tree, export: Callable[[Path], None]) -> None:
    shipped = installation.root() / "dashboards"
    with tempfile.TemporaryDirectory() as folder:
        export(Path(folder))
        tree.overlay(Path(folder), DASHBOARDS)
    tree.overlay(shipped / "provisioning", "etc/grafana/provisioning")
    ini, text = configparser.ConfigParser(interpolation=None), io.StringIO()
    for name, section in tomllib.loads((shipped / "grafana.toml").read_text()).items():
        ini[name] = {key: json.dumps(value).strip('"') for key, value in section.items()}
    ini["server"] = {"http_addr": "127.0.0.1"}
    ini["dashboards"]["default_home_dashboard_path"] = f"/{DASHBOARDS}/overview.json"
    ini.write(text)
    tree.write("etc/grafana/grafana.ini", text.getvalue())
    tree.overlay(sources() / "grafana")
    tree.enable("grafana-server.service")


def install(tree: Tree, spec: Spec) -> None:
    units = payload.units()
    _add(tree, units / "image")
    tree.enable("offpath-host-key.service")
    if spec.role.is_dpu:
        _add(tree, units / "bluefield", "*" if spec.role.is_bluefield else "*tmfifo*")
        _add(tree, installation.root() / "dpu-images/bluefield")
        tree.enable("offpath-ready.service", "offpath-install.service")
    if spec.role.is_bluefield:
        tree.enable("offpath-switchdev.service", "offpath-console.service")
    if spec.fstack:
        _add(tree, units, "fstack.conf")
    if spec.k3s and spec.inventory:
        k3s.install(tree, spec.k3s, spec, spec.inventory)
    if spec.is_control:
        _prometheus(tree, spec.inventory)
    if spec.grafana and spec.export_dashboards:
        _grafana(tree, spec.export_dashboards)
