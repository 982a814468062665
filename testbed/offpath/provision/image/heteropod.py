"""HeteroPod on an image's k3s, as modules/heteropod.nix has it on NixOS."""

import tempfile
from pathlib import Path

from offpath import installation
from offpath.base.inventory import Inventory, Machine, host_and_port
from offpath.provision.image import payload
from offpath.provision.image.spec import Spec
from offpath.provision.image.tree import Tree
from offpath.provision.kubernetes import images

K3S = "var/lib/rancher/k3s"
CHAIN = "etc/offpath/flannel.conflist"
SCHEDULER = "etc/offpath/scheduler.yaml"
#: As the files in kubernetes/ have them.
EXTENDER_PORT = 7410


def _dpus(inventory: Inventory) -> list[Machine]:
    """Those that can join k3s."""
    return [it for it in inventory.with_role("dpu") if inventory.k3s_address(it)]


def is_possible(inventory: Inventory) -> bool:
    return bool(_dpus(inventory))


def check(spec: Spec) -> None:
    """Makes the container, so that a missing program stops a build early."""
    if spec.k3s and spec.inventory and is_possible(spec.inventory):
        images.offpath([spec.role.architecture])


def extender(inventory: Inventory) -> Machine:
    return min(_dpus(inventory), key=lambda it: it.name)


def _install_on_server(tree: Tree, inventory: Inventory) -> None:
    folder = installation.root() / "kubernetes"
    for file in folder.glob("*.yaml"):
        tree.copy(file, f"{K3S}/server/manifests/offpath-{file.name}")
    text = (folder / "scheduler/config.yaml").read_text(encoding="utf-8")
    text = text.replace("KUBECONFIG", f"/{K3S}/server/cred/scheduler.kubeconfig")
    url = host_and_port(inventory.k3s_address(extender(inventory)) or "", EXTENDER_PORT)
    tree.write(SCHEDULER, text.replace(f"DPU_ADDRESS:{EXTENDER_PORT}", url))


def install(tree: Tree, spec: Spec, inventory: Inventory) -> None:
    sources = installation.root() / "pkgs/heteropod"
    tree.copy(sources / "flannel.conflist", CHAIN)
    tree.copy(sources / "modules.conf", "etc/modules-load.d/offpath-heteropod.conf")
    # k3s keeps this folder for plugins, from one of its releases to the next.
    tree.link(f"{K3S}/data/cni/offpath-netns", f"/{payload.HOME}/offpath-netns")
    with tempfile.NamedTemporaryFile() as archive:
        with Path(archive.name).open("wb") as file:
            images.offpath([spec.role.architecture]).write(file)
        tree.copy(Path(archive.name), f"{K3S}/agent/images/offpath.tar")
    if spec.is_control:
        _install_on_server(tree, inventory)
