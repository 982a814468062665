"""Where a card's rshim is, by the flags or by an inventory."""

import re
from pathlib import Path

from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory, Machine
from offpath.base.ssh import Login
from offpath.provision.bfb.rshim import Rshim

DEFAULT_FOLDER = "/dev/rshim0"
_TIME_LIMIT = ["-oConnectTimeout=20", "-oServerAliveInterval=15", "-oServerAliveCountMax=4"]
_HOST = re.compile(r"(?:(\w[\w.-]*)@)?(?:(\w[\w.-]*)|\[([\w:.%]+)\])(?::(\d{1,5}))?", re.ASCII)


def to(folder: str | None, host: str | None, ssh_config: Path | None) -> Rshim:
    folder = DEFAULT_FOLDER if folder is None else folder
    if not folder:
        raise UsageError(f"--rshim is empty; name a folder such as {DEFAULT_FOLDER}")
    if host is None:
        return Rshim(folder)
    if not (parts := _HOST.fullmatch(host)) or not 0 < int(parts[4] or 22) < 65536:
        raise UsageError(f"'{host}' is no [USER@]HOST[:PORT]; an IPv6 address goes in brackets")
    if ssh_config and not ssh_config.is_file():
        raise UsageError(f"--ssh-config names {ssh_config}, which is no file")
    user, name, address, port = parts.groups()
    # It logs in once a second while the card boots, so it must not ask for a password.
    ssh = ["ssh", "-T", "-oBatchMode=yes", *_TIME_LIMIT]
    for flag, value in [("-l", user), ("-p", port), ("-F", ssh_config)]:
        ssh += [flag, str(value)] if value else []
    return Rshim(folder, host, [*ssh, name or address])


def host_in(inventory: Inventory, node: str | None) -> Machine:
    """The node that has the rshim. `node` may name it or its DPU."""
    hosts = [dpu.host for dpu in inventory.with_role("dpu") if dpu.host and dpu.table["rshim"]]
    names = ", ".join(host.name for host in hosts) or "none"
    if node is None and len(hosts) != 1:
        raise UsageError(
            f"name one node with --node; those of {inventory.file} with an rshim are: {names}"
        )
    [machine] = hosts if node is None else inventory.named([node])
    host = machine.host or machine
    if host not in hosts:
        raise UsageError(f"{host.name} has no DPU with an rshim; those that do are: {names}")
    return host


def through(inventory: Inventory, host: Machine) -> Rshim:
    login = Login(inventory, host)
    # This learns or checks the host key, and explains a refusal.
    login.run([*login.command(), "true"])
    return Rshim(host.table["dpu"]["rshim"], host.name, login.command())
