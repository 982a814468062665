"""What only some images run."""

import configparser
import io
import ipaddress
import json
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

from offpath import installation
from offpath.cluster.inventory import Inventory, Machine, host_and_port
from offpath.dashboard import inbox
from offpath.image import heteropod, payload
from offpath.image.order import Order
from offpath.image.tree import Tree

K3S_PORT = 6443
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


def _reachable_at(machine: Machine) -> str:
    """From the other machines."""
    return machine.table["address"] or machine.ip("fabric") or ""


def _k3s(tree: Tree, program: Path, order: Order, inventory: Inventory) -> None:
    tree.copy(program, "usr/bin/k3s")
    tree.find("usr/bin/k3s").chmod(0o755)
    tree.link("usr/bin/kubectl", "k3s")
    tree.overlay(sources() / "k3s")
    tree.enable("k3s.service", "k3s.path")
    [control] = inventory.with_role("control")
    splits_pods = heteropod.is_possible(inventory)
    if splits_pods:
        heteropod.install(tree, order, inventory, _reachable_at(heteropod.extender(inventory)))
    for machine in order.machines:
        settings: dict[str, object] = {"node-name": machine.name}
        # Otherwise it takes the address of the default route, which all DPUs' links may share.
        with suppress(ValueError):
            if not (ip := ipaddress.ip_address(_reachable_at(machine))).is_loopback:
                settings["node-ip"] = str(ip)
        if machine is control:
            # They would take ports and CPU time from what is being measured.
            settings["disable"] = ["metrics-server", "servicelb", "traefik"]
            settings["tls-san"] = [control.table["address"]]
        else:
            settings["server"] = f"https://{host_and_port(control.table['address'], K3S_PORT)}"
        labels = []
        if machine.host:
            labels.append(f"offpath/dpu={order.role.name}")
            settings["node-taint"] = [f"{labels[0]}:PreferNoSchedule"]
        if splits_pods:
            settings |= heteropod.settings(machine)
            labels += heteropod.labels(machine, inventory)
        if labels:
            settings["node-label"] = labels
        kind = "server" if machine is control else "agent"
        # JSON is YAML too.
        tree.write(f"etc/offpath/k3s/{machine.name}.{kind}", json.dumps(settings, indent=2))


def _prometheus(tree: Tree, inventory: Inventory | None) -> None:
    config = tomllib.loads((installation.root() / "dashboards/prometheus.toml").read_text())
    if inventory:
        serving = [it for it in inventory.machines.values() if it.serves]
        port, labels = inventory.cluster["metrics_port"], {"app": inventory.cluster["name"]}
        targets = [host_and_port(_reachable_at(it), port) for it in serving]
        for job in config["scrape_configs"]:
            job["static_configs"] = [{"targets": targets, "labels": labels}]
    config["scrape_configs"].append(inbox.scrape_job())
    tree.copy(Path(inbox.__file__), "usr/share/offpath/inbox.py")
    logins = {it.table["ssh_user"] for it in inventory.with_role("control")} if inventory else set()
    tree.write("etc/offpath/inbox.env", f"USERS={' '.join(logins)}\n")
    tree.write("etc/prometheus/offpath.yml", json.dumps(config, indent=2))
    tree.overlay(sources() / "prometheus")
    tree.enable("offpath-inbox.service", "offpath-prometheus.service")
    tree.mask("prometheus.service")


def _grafana(tree: Tree) -> None:
    # It imports every experiment, which takes seconds.
    from offpath.dashboard import provisioning

    with tempfile.TemporaryDirectory() as folder:
        provisioning.export(Path(folder))
        tree.overlay(Path(folder), DASHBOARDS)
    tree.overlay(provisioning.sources() / "provisioning", "etc/grafana/provisioning")
    ini, text = configparser.ConfigParser(interpolation=None), io.StringIO()
    for name, section in tomllib.loads(
        (provisioning.sources() / "grafana.toml").read_text()
    ).items():
        ini[name] = {key: json.dumps(value).strip('"') for key, value in section.items()}
    ini["server"] = {"http_addr": "127.0.0.1"}
    ini["dashboards"]["default_home_dashboard_path"] = f"/{DASHBOARDS}/overview.json"
    ini.write(text)
    tree.write("etc/grafana/grafana.ini", text.getvalue())
    tree.overlay(sources() / "grafana")
    tree.enable("grafana-server.service")


def install(tree: Tree, order: Order) -> None:
    units = payload.units()
    _add(tree, units / "image")
    if order.role.is_dpu:
        _add(tree, units / "bluefield", "*" if order.role.is_bluefield else "*tmfifo*")
        _add(tree, installation.root() / "dpu-images/bluefield")
        tree.enable("offpath-ready.service", "offpath-install.service")
    if order.role.is_bluefield:
        tree.enable("offpath-switchdev.service")
    if order.fstack:
        _add(tree, units, "fstack.conf")
    if order.k3s and order.inventory:
        _k3s(tree, order.k3s, order, order.inventory)
    if order.is_control:
        _prometheus(tree, order.inventory)
    if order.grafana:
        _grafana(tree)
