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
LINK, LINK_PORT, EXTENDER_PORT = "192.168.100.2", 7479, 7410


def links(inventory: Inventory) -> list[str]:
    """The DPUs' addresses on their links. All hosts dial the same, so HeteroPod needs just one."""
    return sorted({it.table["link"]["dpu"].partition("/")[0] for it in inventory.with_role("dpu")})


def is_possible(inventory: Inventory) -> bool:
    return len(links(inventory)) == 1


def check(spec: Spec) -> str | None:
    """Makes the container, so that a missing program stops a build early. Gives a warning."""
    if not spec.k3s or not spec.inventory:
        return None
    if is_possible(spec.inventory):
        images.offpath([spec.role.architecture])
    elif links(spec.inventory):
        return "this image is without HeteroPod; give every DPU the same `link.dpu`"
    return None


def extender(inventory: Inventory) -> Machine:
    return min(inventory.with_role("dpu"), key=lambda it: it.name)


def _install_on_server(tree: Tree, inventory: Inventory, extender_address: str) -> None:
    folder = installation.root() / "kubernetes"
    [link] = links(inventory)
    for file in folder.glob("*.yaml"):
        text = file.read_text(encoding="utf-8")
        text = text.replace(f"{LINK}:{LINK_PORT}", host_and_port(link, LINK_PORT))
        tree.write(f"{K3S}/server/manifests/offpath-{file.name}", text)
    text = (folder / "scheduler/config.yaml").read_text(encoding="utf-8")
    text = text.replace("KUBECONFIG", f"/{K3S}/server/cred/scheduler.kubeconfig")
    url = host_and_port(extender_address, EXTENDER_PORT)
    tree.write(SCHEDULER, text.replace(f"DPU_ADDRESS:{EXTENDER_PORT}", url))


def install(tree: Tree, spec: Spec, inventory: Inventory, extender_address: str) -> None:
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
        _install_on_server(tree, inventory, extender_address)
