"""`offpath deploy`: looks at the machines, works out what each should have, and plays the roles."""

import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from offpath.base import archive, ssh
from offpath.base.errors import OffpathError, UsageError
from offpath.base.inventory import Inventory, Machine, ip_of, machines_in, place
from offpath.installation import Architecture
from offpath.provision.deploy import playbook, survey
from offpath.provision.deploy.secrets import secret_file
from offpath.provision.deploy.service import Service
from offpath.provision.deploy.survey import Survey
from offpath.provision.image import payload

HUGE_PAGE = 2 << 20
#: Debian's names for what `uname -m` prints.
ARCHITECTURES: dict[str, Architecture] = {"x86_64": "amd64", "aarch64": "arm64"}
STOCK = "stock"


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(it).digest() for it in contents)).hexdigest()


def _flavour(found: Survey) -> str:
    return found["flavour"] or STOCK


def _examine(inventory: Inventory, machine: Machine) -> Survey:
    """Refuses a machine that provisioning would fail on, or cut off."""
    found, name = survey.take(inventory, machine), machine.name
    if not found.has("systemd") or not (found.has("flavour") or found.has("apt")):
        raise OffpathError(f"{name} is neither an Offpath image nor Debian or Ubuntu with systemd")
    if found["architecture"] not in ARCHITECTURES:
        raise OffpathError(f"{name} is {found['architecture']}; Offpath needs x86-64 or arm64")
    if found.has("built_in") and found["machine"] != name:
        raise UsageError(f"the machine at the address of {name} was built as {found['machine']}")
    for address, interface in found.interfaces.items():
        for network, port in machine.ports.items():
            if ip_of(address) == found.ssh_ip and port["interface"] == interface:
                raise UsageError(
                    f"{name} is reached through {interface}, which is also its"
                    f" `{network}.interface`; leave that key out, so that the port stays as it is"
                )
    return found


class Provisions:
    """What the machines get. Its files are in the private folder `work`."""

    def __init__(
        self,
        inventory: Inventory,
        app: Path | None,
        programs: Mapping[str, Path],
        work: Path,
        remove_app: bool,
    ) -> None:
        self._inventory, self._programs, self._work = inventory, programs, work
        # `None` leaves each machine the app that it has.
        self._app, self._app_digest = work / "app.tar", "" if remove_app else None
        if app:
            self._app.write_bytes(archive.app(app, inventory.private_paths()))
            self._app_digest = _digest(self._app.read_bytes())

    def _files(self, architecture: Architecture) -> Path:
        """Those of our images, for a machine that has none, with the user's own programs."""
        tree, packed = self._work / architecture, self._work / f"{architecture}.tar"
        if not packed.exists():
            payload.stage(architecture, tree)
            # With its folders, it would reset the modes and times of /usr and /etc.
            files = {
                k: v for k, v in archive.listing(tree).items() if v.is_symlink() or v.is_file()
            }
            if own := self._programs.get(architecture):
                programs = [it for it in files if str(Path(it).parent) == payload.HOME]
                found = {it: (own / Path(it).name).resolve() for it in programs}
                files |= {name: path for name, path in found.items() if path.is_file()}
            packed.write_bytes(archive.pack(files))
        return packed

    def variables(self, machine: Machine, found: Survey) -> dict[str, object]:
        """For the roles. Those that end in `now`, and those that ask something, are what it has."""
        inventory, flavour = self._inventory, _flavour(found)
        architecture = ARCHITECTURES[found["architecture"]]
        lacks_files = flavour == STOCK or (flavour == "debian" and architecture in self._programs)
        files = self._files(architecture) if lacks_files else None
        identity = {"inventory.toml": inventory.as_toml(), "machine": f"{machine.name}\n"}
        address = {"address.env": f"OFFPATH_ADDRESS={found.ssh_ip}\n"}
        wanted = {"cluster-key": machine.serves, "k3s-token": machine.roles != ["client"]}
        secrets = [secret_file(inventory, name) for name, is_due in wanted.items() if is_due]
        inputs = [it.read_bytes() for it in [*secrets, files] if it]
        app_digest = found["app_digest"] if self._app_digest is None else self._app_digest
        inputs += [text.encode() for text in [*(identity | address).values(), app_digest]]
        # A NixOS system that was built for this node has its name, ports and hugepages already.
        is_built_in = found.has("built_in")
        is_stock_card = flavour == STOCK and machine.table.get("model", "virtual") != "virtual"
        variables = {
            "flavour": flavour,
            "serves": machine.serves,
            "duties": [*machine.roles, *(["client"] if machine is inventory.client else [])],
            "files": files,
            "drop_in": payload.units() / "bluefield/root.conf" if is_stock_card else None,
            "identity": address if is_built_in else identity | address,
            "ports": {} if is_built_in else machine.ports,
            "hugepages": 0 if is_built_in else machine.table["hugepages"] // HUGE_PAGE,
            "secrets": secrets,
            "app": self._app,
            "app_digest": app_digest,
            "digest": _digest(*inputs),
            "hugepages_now": int(found["hugepages"] or 0),
            "app_digest_now": found["app_digest"],
            "has_changed": _digest(*inputs) != found["digest"],
            "hostname": found["hostname"],
            "addresses": list(found.interfaces),
            "packages": found.every("package"),
            "found": found.every("found"),
            "has_python": found.has("python"),
            "has_networkd": found.has("networkd"),
            "has_gateway": found.has("gateway"),
            "is_running": found.has("running"),
        }
        return {f"offpath_{name}": value for name, value in variables.items()}

    def deliver(self, surveys: Mapping[Machine, Survey]) -> None:
        variables = {
            ssh.Login(self._inventory, machine): self.variables(machine, found)
            for machine, found in surveys.items()
        }
        if not playbook.play(variables, self._work):
            raise OffpathError("provisioning failed, as shown above; mend that and run it again")


def _awaits_its_link(machine: Machine, surveys: Mapping[Machine, Survey]) -> bool:
    """Whether it is a DPU that can be reached only once its host has been provisioned."""
    if not machine.host or machine.host not in surveys:
        return False
    link = machine.table["link"]
    return bool(link["interface"]) and link["host"] not in surveys[machine.host].interfaces


def _provision(inventory: Inventory, machines: Sequence[Machine], provisions: Provisions) -> None:
    examine = partial(_examine, inventory)
    surveys = ssh.on_all([it for it in machines if not it.host], examine)
    dpus = [it for it in machines if it.host]
    # With no address on the link, a host would send that traffic to its default route.
    later = [it for it in dpus if _awaits_its_link(it, surveys)]
    provisions.deliver(surveys | ssh.on_all([it for it in dpus if it not in later], examine))
    if later:
        provisions.deliver(ssh.on_all(later, examine))


def deploy(
    file: Path,
    *,
    app: Path | None = None,
    remove_app: bool = False,
    only: Sequence[str] = (),
    new_host_keys: Sequence[str] = (),
    programs: Mapping[str, Path] = {},
) -> str:
    """Returns a line that says what runs now."""
    inventory = Inventory(file)
    machines = inventory.named(only) or list(inventory.machines.values())
    if app and remove_app:
        raise UsageError("give --app or --remove-app, not both")
    if inventory.cluster["app"] and not remove_app:
        app = app or Path(inventory.cluster["app"])
    placement = place(app, file) if app else None
    playbook.program()
    for machine in inventory.named(new_host_keys):
        ssh.forget_host_key(inventory, machine)
    # A socket's path in it must be short, and TMPDIR may not be.
    with tempfile.TemporaryDirectory(prefix="offpath-deploy-", dir="/tmp") as work:
        provisions = Provisions(inventory, app, programs, Path(work), remove_app)
        _provision(inventory, machines, provisions)
    done = f"provisioned {', '.join(machine.name for machine in machines)}"
    if not placement or not set(machines_in(placement)) <= {it.name for it in machines}:
        return done
    service = Service(inventory, inventory.named(machines_in(placement)))
    service.await_ready()
    url = service.status()["url"]
    return f"{done}; " + (f"serving {url}" if url else "running an app with no routes")
