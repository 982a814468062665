"""What the user has asked for. All that can be wrong with it is found before the work begins."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from re import fullmatch

from offpath.base.errors import OffpathError, UsageError
from offpath.base.inventory import Inventory, Machine
from offpath.provision.bfb import devices, stream
from offpath.provision.bfb.contents import Contents
from offpath.provision.image import payload, roles, tools

HUGE_PAGE = 2 << 20
#: Linux reads 2,047 bytes of arguments, and the image has some of its own.
MAX_APPEND = 1500
FORMATS = ["disk", "netboot"]
_ELF_MACHINES = {"amd64": 62, "arm64": 183}


def packages_in(word: str) -> list[str]:
    """A folder stands for its .deb files. It needs a slash, to be told from a package's name."""
    if "/" not in word or not Path(word).is_dir():
        return [word]
    if debs := sorted(str(it) for it in Path(word).iterdir() if it.suffix.lower() == ".deb"):
        return debs
    raise UsageError(f"{word} holds no .deb file")


@dataclass(frozen=True, kw_only=True)
class Spec:
    role: roles.Role
    inventory: Inventory | None = None
    formats: Sequence[str] = ()
    append: str = ""
    base: Path | None = None
    #: Names in Debian, and paths of .deb files.
    packages: Sequence[str] = ()
    kernel: Sequence[Path] = ()
    programs: Path | None = None
    fstack: Path | None = None
    k3s: Path | None = None
    grafana: Path | None = None
    #: With `grafana`: writes the dashboards into a folder.
    export_dashboards: Callable[[Path], None] | None = None

    @cached_property
    def machines(self) -> list[Machine]:
        """Those that the image is for."""
        return self.role.machines(self.inventory) if self.inventory else []

    @property
    def is_control(self) -> bool:
        """A node with several roles can boot the image of any."""
        return self.role.name == "control" or any("control" in it.roles for it in self.machines)

    @property
    def keys(self) -> list[str]:
        return list(self.inventory.ssh["keys"]) if self.inventory else []

    @property
    def debs(self) -> list[Path]:
        own = [Path(it) for it in self.packages if it.lower().endswith(".deb")]
        return [*own, *filter(None, [self.grafana])]

    @property
    def names(self) -> list[str]:
        return [it.lower() for it in self.packages if not it.lower().endswith(".deb")]

    @property
    def cmdline(self) -> str:
        # Reserved at boot, they are sure to be found. `offpath deploy` adds what some have more.
        pages = min((it.table["hugepages"] for it in self.machines), default=0) // HUGE_PAGE
        hugepages = f"default_hugepagesz=2M hugepagesz=2M hugepages={pages}"
        return f"{self.role.cmdline} {hugepages} {self.append}".strip()

    def wants(self, form: str) -> bool:
        return not self.formats or form in self.formats

    def check(self) -> None:
        role = self.role
        if self.inventory and not self.machines:
            raise UsageError(f"{self.inventory.file} has no machine for a {role.name} image")
        if unknown := set(self.formats) - set(FORMATS):
            raise UsageError(f"there is no format {min(unknown)!r}; use disk or netboot")
        for option, is_misplaced, cure in [
            ("--format", self.formats and role.is_dpu, "a DPU's always runs from RAM"),
            ("--base", self.base and not role.is_dpu, "only a DPU boots a BFB"),
            ("--fstack", self.fstack and role.is_dpu, "the gateway runs on a host"),
            ("--grafana", self.grafana and not self.is_control, "it runs on the control node"),
        ]:
            if is_misplaced:
                raise UsageError(f"{option} is not for a {role.name} image, as {cure}")
        if not fullmatch(f"[ -~]{{0,{MAX_APPEND}}}", self.append):
            raise UsageError(f"--append must be one line of up to {MAX_APPEND} ASCII characters")
        for name in self.names:
            if not fullmatch(r"[a-z0-9][a-z0-9.+-]*[a-z0-9+]", name):
                raise UsageError(f"{name!r} is neither a package's name nor a .deb file")
        for deb in [*self.debs, *self.kernel]:
            self._check_deb(deb)
        self._check_programs()
        if self.base:
            self._check_base(self.base)

    def own_programs(self) -> dict[str, Path]:
        """Those in `programs` that take the place of ours."""
        if not self.programs:
            return {}
        names = payload.binaries(self.role.architecture)
        return {name: self.programs / name for name in names if (self.programs / name).is_file()}

    def _check_programs(self) -> None:
        payload.binaries(self.role.architecture)
        if self.programs and "offpathd" not in self.own_programs():
            raise UsageError(f"{self.programs} has no offpathd; name a build's target/release")
        if self.programs and self.fstack:
            raise UsageError("--programs and --fstack each bring an offpathd; leave one out")
        if self.fstack and not (self.fstack / "lib/libfstack.a").is_file():
            raise UsageError(f"{self.fstack} has no lib/libfstack.a; name F-Stack's prefix")
        if self.k3s and not (self.inventory and self.inventory.with_role("control")):
            raise UsageError("k3s has no server; give a node of --inventory the role `control`")
        if self.k3s and self.inventory and not all(map(self.inventory.k3s_address, self.machines)):
            raise UsageError(
                "the DPUs share no network with k3s's other nodes; give every node that is not only"
                " a client a `fabric` address, or each DPU an `address`"
            )
        expected = struct.pack("<H", _ELF_MACHINES[self.role.architecture])
        for program in [*self.own_programs().values(), *filter(None, [self.k3s])]:
            with stream.open_input(program) as file:
                head = file.read(20)
            if not head.startswith(b"\x7fELF") or head[18:] != expected:
                raise UsageError(f"{program} is not a program for {self.role.architecture}")

    def _check_deb(self, deb: Path) -> None:
        if not deb.is_file():
            raise UsageError(f"there is no file {deb}")
        try:
            found = tools.run("dpkg-deb", "--field", deb.absolute(), "Architecture")
        except OffpathError:
            raise UsageError(f"{deb} is not a Debian package") from None
        if (architecture := found.decode().strip()) not in {"all", self.role.architecture}:
            raise UsageError(
                f"{deb} is for {architecture}, but a {self.role.name} image needs"
                f" {self.role.architecture}"
            )

    def _check_base(self, base: Path) -> None:
        card = devices.find(self.role.device or "")
        with stream.open_input(base) as file:
            if fault := Contents(file).base_fault(card):
                raise UsageError(
                    f"{base} {fault}; use default.bfb of a release that knows the card"
                )
