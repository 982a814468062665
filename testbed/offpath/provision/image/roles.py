"""The kinds of image, and what each is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory, Machine
from offpath.installation import Architecture
from offpath.provision.bfb import devices


def _dpdk(*libraries: str) -> list[str]:
    """Their packages' names end in the number of DPDK's ABI."""
    return [f'?name("^librte-{library}-?[0-9]+$")' for library in libraries]


EVERYWHERE = [
    # Without usr-is-merged, apt would pick a tool that merges /usr, and Perl to run it.
    *["?essential", "usr-is-merged", "apt", "ca-certificates", "mawk", "netbase"],
    *["systemd", "systemd-resolved", "systemd-sysv", "systemd-timesyncd", "dbus", "udev"],
    *["busybox-static", "kmod", "openssh-server", "python3", "sudo"],
    *["ethtool", "iproute2", "iputils-ping", "less", "nftables", "pciutils", "procps", "wrk"],
    *["rdma-core", "ibverbs-providers", "ibverbs-utils", "librdmacm1"],
    *["dpdk", *_dpdk("mempool-ring", "net-(af-packet|bond|mlx5|tap|virtio)", "timer")],
]
ON_A_HOST = ["curl", "e2fsprogs", "haproxy", "nginx", "runc", "systemd-boot-efi"]
#: For offpath-install.
ON_A_DPU = ["efibootmgr", "fdisk", "mtools"]
ON_THE_CONTROL_NODE = ["prometheus"]

#: For the IOMMU, so that VFIO can use it and the kernel's own DMA pays nothing.
_PASS_THROUGH = "iommu.passthrough=1"
_HOST = f"console=tty0 console=ttyS0,115200 intel_iommu=on {_PASS_THROUGH}"

_BLUEFIELD = {
    "MLXBF_TMFIFO": "the console and the link to the host",
    "MLXBF_GIGE": "the management port",
    "MLXBF_BOOTCTL": "telling `offpath bfb flash` that it is up",
    "MLXBF_PMC": "the performance counters",
    "MLX5_CORE": "the NIC",
    "MLX5_ESWITCH": "the host's link",
    "MLX5_BRIDGE": "switching in hardware",
    "MLX5_SF": "the DPU's own port on the fabric",
}


@dataclass(frozen=True)
class Role:
    name: str
    cmdline: str
    #: For a DPU, the card that its BFB is for.
    device: str | None = None
    #: Options that its kernel should have, and what for.
    drivers: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_dpu(self) -> bool:
        return self.device is not None

    @property
    def is_bluefield(self) -> bool:
        return self.name.startswith("bluefield")

    @property
    def architecture(self) -> Architecture:
        return "arm64" if self.is_dpu else "amd64"

    def machines(self, inventory: Inventory) -> list[Machine]:
        if self.is_dpu:
            return [it for it in inventory.with_role("dpu") if it.table["model"] == self.name]
        return inventory.with_role(self.name)


def _bluefield(name: str, device: str, emmc: str) -> Role:
    cmdline = f"{devices.find(device).cmdline} {_PASS_THROUGH}"
    return Role(name, cmdline, device, {**_BLUEFIELD, emmc: "installing on the eMMC"})


ROLES = [
    *(Role(name, _HOST) for name in ("worker", "ingress", "control", "client")),
    _bluefield("bluefield2", "bf2", "MMC_DW_BLUEFIELD"),
    _bluefield("bluefield3", "bf3", "MMC_SDHCI_OF_DWCMSHC"),
    Role("virtual", "console=ttyAMA0", "bf2", {"DEV_DAX_PMEM": "the windows"}),
]


def find(name: str, inventory: Inventory | None) -> Role:
    """`dpu` is the one model that the inventory has."""
    wanted = name.strip().lower().replace("-", "").replace("bf", "bluefield")
    if wanted == "dpu":
        dpus = [it for it in ROLES if it.is_dpu]
        present = [it for it in dpus if inventory and it.machines(inventory)]
        if len(present) == 1:
            return present[0]
        raise UsageError(f"name the DPU's model: {', '.join(it.name for it in present or dpus)}")
    for role in ROLES:
        if wanted == role.name or (role.is_dpu and wanted.replace("dpu", "") == role.name):
            return role
    raise UsageError(f"there is no role {name!r}; use {', '.join(it.name for it in ROLES)}")
