"""What must change on a machine. The roles do just that, and `--check` prints it."""

import hashlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from offpath.base import archive
from offpath.base.inventory import Inventory, Machine, ip_of
from offpath.installation import Architecture
from offpath.provision import workloads
from offpath.provision.deploy import settings
from offpath.provision.deploy.secrets import secret_file
from offpath.provision.deploy.survey import Survey
from offpath.provision.image import payload

#: Debian's names for what `uname -m` prints.
ARCHITECTURES: dict[str, Architecture] = {"x86_64": "amd64", "aarch64": "arm64"}
PACKAGES = ["ibverbs-providers", "iproute2", "librdmacm1", "util-linux"]
#: The load generator, the baselines' proxy and server, and the runtime of Swift's containers.
PACKAGES_BY_ROLE = {"worker": ["nginx", "runc"], "ingress": ["nginx"], "client": ["wrk"]}
#: A survey itself can take a good part of this.
CLOCK_TOLERANCE_S = 60
_ARCHIVE = "/var/cache/offpath-files.tar"


def _digest(*contents: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(it).digest() for it in contents)).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The roles get each field as `offpath_FIELD`."""

    python: bool
    packages: list[str]
    #: The servers among those, which should not start at boot.
    quieted: list[str]
    #: A tar file of Offpath's own.
    programs: Path | None
    written: dict[str, str]
    removed: list[str]
    secrets: list[Path]
    #: The files that get the host name.
    hostname_files: list[str]
    clock: bool
    hugepages: int
    networkd: bool
    reloads_ports: bool
    #: Addresses that have yet to appear, each with its port.
    awaited: dict[str, str]
    drains: bool
    stops: bool
    removes_app: bool
    #: A tar file, and its digest.
    app: Path | None
    app_digest: str
    #: Of all that the service is to start on, if it must start.
    start_digest: str

    def describe(self) -> Iterator[str]:
        for is_due, what in [
            (self.python, "install Python"),
            (self.packages, f"install {', '.join(self.packages)}"),
            (self.programs, "install Offpath's programs"),
            *((True, f"write {it}") for it in self.written),
            *((True, f"remove {it}") for it in self.removed),
            *((True, f"deliver the secret {it.name}") for it in self.secrets),
            (self.hostname_files, "set the host name"),
            (self.clock, "set the clock"),
            (self.hugepages, f"reserve {self.hugepages} hugepages"),
            (self.networkd, "start systemd-networkd"),
            (self.stops, "stop the app"),
            (self.removes_app, "remove the app"),
            (self.app, "install the app"),
            (self.start_digest, "start the app"),
        ]:
            if is_due:
                yield what


class Provisions:
    """What the machines should have. Its files are in the private folder `work`."""

    def __init__(
        self,
        inventory: Inventory,
        app: Path | None,
        programs: Mapping[str, Path],
        work: Path,
        remove_app: bool,
        has_workloads: bool = False,
        pythons: Collection[str] = (),
    ) -> None:
        self._inventory, self._programs, self._work = inventory, programs, work
        self._has_workloads = has_workloads
        # `None` leaves each machine the app that it has.
        self._app, self._app_digest = work / "app.tar", "" if remove_app else None
        if app:
            self._app.write_bytes(archive.app(app, inventory.private_paths(), pythons))
            self._app_digest = _digest(self._app.read_bytes())

    def _files(self, found: Survey) -> Path | None:
        """Those of our images, for a machine that has none, with the user's own programs."""
        architecture = ARCHITECTURES[found["architecture"]]
        own = self._programs.get(architecture)
        if found.has("flavour") and not (found["flavour"] == "debian" and own):
            return None
        tree, packed = self._work / architecture, self._work / f"{architecture}.tar"
        if not packed.exists():
            payload.stage(architecture, tree)
            # With its folders, it would reset the modes and times of /usr and /etc.
            files = {
                k: v for k, v in archive.listing(tree).items() if v.is_symlink() or v.is_file()
            }
            if own:
                programs = [it for it in files if str(Path(it).parent) == payload.HOME]
                built = {it: (own / Path(it).name).resolve() for it in programs}
                files |= {name: path for name, path in built.items() if path.is_file()}
            packed.write_bytes(archive.pack(files))
        return packed

    def _secrets(self, machine: Machine, found: Survey) -> list[Path]:
        is_member = machine.roles != ["client"]
        # hetero-netns has a daemon on every node of k3s.
        has_key = machine.serves or (is_member and found.has("k3s"))
        wanted = {"cluster-key": has_key, "k3s-token": is_member}
        return [secret_file(self._inventory, name) for name, is_due in wanted.items() if is_due]

    def _packages(self, machine: Machine, found: Survey) -> list[str]:
        duties = [*machine.roles, *["client"] * (machine is self._inventory.client)]
        wanted = {*PACKAGES, *(name for it in duties for name in PACKAGES_BY_ROLE.get(it, []))}
        if self._has_workloads and machine.host:
            wanted |= {*workloads.ON_A_DPU, *workloads.COMPILERS}
            wanted |= {*workloads.DPDK} if machine.table["model"] == "virtual" else set()
        elif self._has_workloads and "worker" in machine.roles:
            wanted |= {*workloads.ON_A_HOST, *workloads.COMPILERS, *workloads.DPDK}
        return [] if found.has("flavour") else sorted(wanted - {*found.every("package")})

    def _next_app(self, found: Survey) -> str:
        return found["app_digest"] if self._app_digest is None else self._app_digest

    def _start_digest(self, machine: Machine, found: Survey) -> str:
        files = [*self._secrets(machine, found), *filter(None, [self._files(found)])]
        texts = settings.for_the_service(self._inventory, machine, found).values()
        inputs = [*map(Path.read_bytes, files), *map(str.encode, [*texts, self._next_app(found)])]
        return _digest(*inputs)

    def _of(self, machine: Machine, found: Survey, is_stale: bool, drains: bool) -> Changes:
        digests, modes = found.by_file("digest_of"), found.by_file("mode_of")

        def has(path: str, content: bytes, mode: str = "644") -> bool:
            own = hashlib.sha256(content).hexdigest()
            return (digests.get(path), modes.get(path)) == (own, f"{mode}:0")

        wanted = settings.wanted(self._inventory, machine, found)
        written = {path: it for path, it in wanted.items() if not has(path, it.encode())}
        ours = [] if found.has("built_in") else filter(settings.OURS.fullmatch, digests)
        removed = [it for it in ours if it not in wanted]
        files, packages = self._files(found), self._packages(machine, found)
        has_files = not files or (found.has("unpacked") and has(_ARCHIVE, files.read_bytes()))
        names = {
            "debian": ["/proc/sys/kernel/hostname", "/etc/hostname"],
            "nixos": ["/proc/sys/kernel/hostname"],
        }
        pages = 0 if found.has("built_in") else machine.table["hugepages"] // settings.HUGE_PAGE
        # Not the link, whose interface comes and goes with the DPU.
        ports = (
            [] if found.has("built_in") else [v for k, v in machine.ports.items() if k != "link"]
        )
        app, is_running = self._next_app(found), found.has("running")
        replaces = machine.serves and app != found["app_digest"]
        stops = is_running and (replaces or (drains and found.has("gateway")))
        starts = machine.serves and app and (is_stale or stops or not is_running)
        return Changes(
            python=not found.has("python"),
            packages=packages,
            quieted=[
                it
                for it in workloads.SERVERS
                if it in packages and f"{it}-common" not in found.every("package")
            ],
            programs=None if has_files else files,
            written=written,
            removed=removed,
            secrets=[
                it
                for it in self._secrets(machine, found)
                if not has(f"/etc/offpath/secrets/{it.name}", it.read_bytes(), "600")
            ],
            hostname_files=names.get(found["flavour"], []) * (found["hostname"] != machine.name),
            # A DPU seldom has a way to a time server.
            clock=bool(machine.host)
            and abs(int(found["clock"]) - int(found["own_clock"])) > CLOCK_TOLERANCE_S,
            hugepages=pages if pages > int(found["hugepages"] or 0) else 0,
            networkd=not found.has("networkd")
            and any(it.startswith(settings.PORTS) for it in wanted),
            reloads_ports=found.has("networkd")
            and any(it.startswith(settings.PORTS) for it in [*written, *removed]),
            awaited={
                ip_of(it["address"]): it["interface"] or "any interface"
                for it in ports
                if it["address"] not in found.interfaces
            },
            drains=stops and found.has("gateway"),
            stops=stops,
            removes_app=replaces and found.has("app"),
            app=self._app if replaces and app else None,
            app_digest=app,
            start_digest=self._start_digest(machine, found) if starts else "",
        )

    def changes(self, surveys: Mapping[Machine, Survey]) -> dict[Machine, Changes]:
        stale = {k for k, v in surveys.items() if self._start_digest(k, v) != v["digest"]}
        # The gateway answers its open requests as it stops, for which it needs the other parts.
        drains = any(surveys[it].has("running") for it in stale)
        return {k: self._of(k, v, k in stale, drains) for k, v in surveys.items()}
