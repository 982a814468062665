"""k3s in an image, with each machine's settings from pkgs/k3s/settings.toml."""

import ipaddress
import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from offpath import installation
from offpath.base.inventory import Inventory, Machine, host_and_port
from offpath.provision.image import heteropod
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree


def _settings(machine: Machine, model: str, inventory: Inventory) -> dict[str, Any]:
    [control], splits_pods = inventory.with_role("control"), heteropod.is_possible(inventory)
    server = inventory.k3s_address(control) or ""
    values = {
        "control": control.table["address"],
        "control_inside": server,
        "control_host": host_and_port(server, "").removesuffix(":"),
        "model": model,
        "cni_chain": f"/{heteropod.CHAIN}",
        "scheduler": f"/{heteropod.SCHEDULER}",
    }
    text = (installation.root() / "pkgs/k3s/settings.toml").read_text()
    tables = tomllib.loads(re.sub(r"@([a-z_]+)@", lambda name: values[name[1]], text))
    applies = {
        "server": machine is control,
        "control": machine is control,
        "agent": machine is not control,
        "dpu": machine.host is not None,
        "heteropod": splits_pods,
        "scheduler": splits_pods and machine is control,
        "extender": splits_pods and machine is heteropod.extender(inventory),
    }
    settings: dict[str, Any] = {"node-name": machine.name}
    # Otherwise it takes the address of the default route.
    with suppress(ValueError):
        if not (ip := ipaddress.ip_address(inventory.k3s_address(machine) or "")).is_loopback:
            settings["node-ip"] = str(ip)
    for table in filter(applies.__getitem__, tables):
        for key, value in tables[table].items():
            settings[key] = settings[key] + value if key in settings else value
    return settings


def install(tree: Tree, program: Path, spec: Spec, inventory: Inventory) -> None:
    tree.copy(program, "usr/bin/k3s")
    tree.find("usr/bin/k3s").chmod(0o755)
    tree.link("usr/bin/kubectl", "k3s")
    tree.overlay(installation.root() / "pkgs/debian/k3s")
    for name in ("identity", "interface"):
        tree.copy(installation.root() / f"pkgs/k3s/offpath-k3s-{name}", "usr/bin/")
    tree.enable("k3s.service", "k3s.path")
    if heteropod.is_possible(inventory):
        heteropod.install(tree, spec, inventory)
    for machine in spec.machines:
        kind = "server" if "control" in machine.roles else "agent"
        # JSON is YAML too.
        settings = json.dumps(_settings(machine, spec.role.name, inventory), indent=2)
        tree.write(f"etc/offpath/k3s/{machine.name}.{kind}", settings)
