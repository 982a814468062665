"""A first look at a machine, which also shows whether it can be reached."""

import shlex
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.resources import files

from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine
from offpath.base.ssh import Login


@dataclass(frozen=True)
class Survey:
    """The output of `survey.sh`."""

    lines: dict[str, list[str]]

    def every(self, key: str) -> list[str]:
        return self.lines.get(key, [])

    def __getitem__(self, key: str) -> str:
        return next(iter(self.every(key)), "")

    def has(self, key: str) -> bool:
        return bool(self[key])

    @property
    def interfaces(self) -> dict[str, str]:
        """By address, with its prefix length."""
        return dict(line.partition(" ")[::2] for line in self.every("address"))

    def by_file(self, key: str) -> dict[str, str]:
        """`digest_of` or `mode_of`, by path."""
        return {
            path.strip(): it for it, _, path in (line.partition(" ") for line in self.every(key))
        }

    @property
    def ssh_ip(self) -> str:
        """The machine's address at which SSH arrived."""
        return "".join(self["connection"].split()[2:3])


def take(inventory: Inventory, machine: Machine) -> Survey:
    login = Login(inventory, machine)
    script = files(__package__).joinpath("survey.sh").read_text(encoding="utf-8")
    *ssh, remote = login.as_root(["env", *machine.assignments, "sh", "-c", script])
    # sudo would drop that variable.
    connection = shlex.join(["sh", "-c", 'echo "connection $SSH_CONNECTION"'])
    done = login.run([*ssh, f"{connection} && {remote}"])
    if done.returncode != 0:
        cure = "" if login.user == "root" else "; that user needs sudo without a password"
        raise OffpathError(f"cannot work as root on {login}: {done.stderr.strip()}{cure}")
    lines = defaultdict(list, own_clock=[str(int(time.time()))])
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        lines[key].append(value.strip())
    return Survey(dict(lines))


def pythons(surveys: Mapping[Machine, Survey]) -> set[str]:
    """The versions that workers have. One that has none will get Debian 12's."""
    return {
        it["python_version"] or "3.11"
        for machine, it in surveys.items()
        if "worker" in machine.roles
    }
