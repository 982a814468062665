"""How a machine is reached, and known to be the right one. Ansible and the target both go this way.

A machine's host key is pinned in the inventory, or else learnt at first contact and kept under the
machine's name. A DPU that boots from RAM has a new one each time. That is learnt through its host,
over the private link between the two, where nothing else can answer.
"""

import shlex
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from offpath import installation
from offpath.base import ssh_config
from offpath.base.errors import OffpathError
from offpath.base.inventory import Inventory, Machine, ip_of

T = TypeVar("T")

#: An emulated DPU takes many seconds over a handshake.
CONNECT_S = 30
#: What `ssh` says when a host answers and the DPU behind it does not.
NOT_FORWARDED = "stdio forwarding failed"
COMMAND_S = 3 * CONNECT_S
#: A connection is given up after three silences this long.
ALIVE_S = 7
#: `ssh`'s own exit status, as opposed to the command's.
FAILED = 255
AT_ONCE = 32
_KEY_REFUSED = "Host key verification failed"


class Unreachable(OffpathError):
    """Names the machines, and says why."""


def _key_file(inventory: Inventory, machine: Machine) -> Path:
    folder = inventory.state() / "host-keys"
    folder.mkdir(exist_ok=True)
    return folder / machine.name


def forget_host_key(inventory: Inventory, machine: Machine) -> None:
    _key_file(inventory, machine).unlink(missing_ok=True)


def _literal(text: str) -> str:
    """Keeps `ssh` from expanding it."""
    return text.replace("%", "%%")


def _quoted(path: Path | str) -> str:
    return '"' + _literal(str(path)).replace("\\", "\\\\").replace('"', '\\"') + '"'


class Login:
    """One way into one machine."""

    def __init__(self, inventory: Inventory, machine: Machine, by_link: bool = False) -> None:
        self.inventory, self.machine, table = inventory, machine, machine.table
        self.key_file = _key_file(inventory, machine)
        self.address: str = table["address"] or ip_of(table["link"]["dpu"])
        user, port = ssh_config.user_and_port(self.address, inventory.ssh["config"])
        self.user: str = table["ssh_user"] or user
        self.port: int = table["ssh_port"] or port
        self.through: Login | None = None
        if machine.host and (by_link or not table["address"]):
            self.port = ssh_config.PORT if table["address"] else self.port
            self.address = ip_of(table["link"]["dpu"])
            self.through = Login(inventory, machine.host)
        if pinned := table["host_key"]:
            line = f"{machine.name} {pinned}\n"
            if not self.key_file.exists() or self.key_file.read_text(encoding="utf-8") != line:
                self.key_file.write_text(line, encoding="utf-8")

    def __str__(self) -> str:
        through = f" through {self.through.machine.name}" if self.through else ""
        return f"{self.machine.name} ({self.user}@{self.address} port {self.port}{through})"

    def options(self) -> list[str]:
        """All of `ssh`'s but the user and the port. They prevail over the user's own files."""
        settings: dict[str, object] = {
            "BatchMode": "yes",
            "ConnectTimeout": CONNECT_S,
            "ServerAliveInterval": ALIVE_S,
            "ServerAliveCountMax": 3,
            "LogLevel": "ERROR",
            "ForwardAgent": "no",
            "HostKeyAlias": self.machine.name,
            "UserKnownHostsFile": _quoted(self.key_file),
            "GlobalKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "accept-new",
            "CheckHostIP": "no",
            "HashKnownHosts": "no",
            "UpdateHostKeys": "no",
        }
        if identity := self.inventory.ssh["identity"]:
            settings |= {"IdentityFile": _quoted(identity), "IdentitiesOnly": "yes"}
        if self.through:
            jump = self.through.command("-W", f"[{self.address}]:{self.port}")
            settings["ProxyCommand"] = _literal(shlex.join(jump))
        config = self.inventory.ssh["config"]
        words = [word for key, value in settings.items() for word in ("-o", f"{key}={value}")]
        return [*(["-F", config] if config else []), *words]

    def command(self, *options: str) -> list[str]:
        """`ssh` with a connection of its own, which ends when it does."""
        own = ["-T", "-S", "none", "-l", self.user, "-p", str(self.port)]
        return ["ssh", *self.options(), *own, *options, "--", self.address]

    def tunnel(self, url: str) -> list[str]:
        """The command whose standard streams are a connection from that machine to `url`."""
        return self.command("-W", urlsplit(url).netloc)

    def as_root(self, words: Sequence[str]) -> list[str]:
        """The command on this machine that runs `words` on that one."""
        sudo = [] if self.user == "root" else ["sudo", "-n", "--"]
        return [*self.command(), shlex.join([*sudo, *words])]

    def _attempt(self, command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
        if not installation.which("ssh"):
            raise OffpathError("ssh is not installed; it is in the package openssh-client")
        try:
            return subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=COMMAND_S,
            )
        except subprocess.TimeoutExpired:
            return subprocess.CompletedProcess(command, FAILED, "", f"silent for {COMMAND_S} s")

    def _relearn_host_key(self) -> bool:
        link = Login(self.inventory, self.machine, by_link=True)
        link.key_file = self.key_file.with_name(f"{self.machine.name}.new")
        link.key_file.unlink(missing_ok=True)
        if link._attempt([*link.command(), "true"]).returncode != 0:
            link.key_file.unlink(missing_ok=True)
            return False
        link.key_file.replace(self.key_file)
        _say(f"{self.machine.name} has a new host key, as seen from its host")
        return True

    def run(self, command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
        """Runs a short command from `as_root` or `command`, and sees to the host key."""
        is_new = not self.key_file.exists()
        done = self._attempt(command)
        is_refused = done.returncode == FAILED and _KEY_REFUSED in done.stderr
        may_change = self.machine.host and not self.machine.table["host_key"]
        if is_refused and may_change and self._relearn_host_key():
            done = self._attempt(command)
        if done.returncode == FAILED:
            raise Unreachable(f"cannot reach {self}: {self.explain(done.stderr)}")
        if is_new and self.key_file.exists():
            listed = self._attempt(["ssh-keygen", "-l", "-f", str(self.key_file)]).stdout.split()
            _say(f"first contact with {self.machine.name}; its host key is {' '.join(listed[1:2])}")
        return done

    def explain(self, complaint: str) -> str:
        """The cause and the cure, from what `ssh` said."""
        if _KEY_REFUSED in complaint:
            is_host = self.through and f" for {self.machine.name} has changed" not in complaint
            machine = self.through.machine if self.through and is_host else self.machine
            if machine.table["host_key"]:
                return f"the host key of {machine.name} is not the inventory's `host_key`"
            return (
                f"the host key of {machine.name} has changed; if you have reinstalled it or it "
                f"boots from the network, run `offpath deploy --new-host-key {machine.name}`"
            )
        cause = "; ".join(
            line.removeprefix("ssh: ") for line in complaint.strip().splitlines()[-3:]
        )
        if "Permission denied" in cause:
            return f"{cause} Add its key to your agent, or set `ssh.identity` in the inventory"
        return cause or "the connection ended"


def _say(news: str) -> None:
    sys.stderr.write(f"offpath: {news}\n")


def on_each(
    machines: Sequence[Machine], action: Callable[[Machine], T]
) -> tuple[dict[Machine, T], dict[Machine, OffpathError]]:
    """On all at once. Returns what it gave for some machines, and why it failed for the others."""
    results: dict[Machine, T] = {}
    failures: dict[Machine, OffpathError] = {}
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        for machine, future in [(it, threads.submit(action, it)) for it in machines]:
            try:
                results[machine] = future.result()
            except OffpathError as error:
                failures[machine] = error
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return results, failures


def on_all(machines: Sequence[Machine], action: Callable[[Machine], T]) -> dict[Machine, T]:
    results, failures = on_each(machines, action)
    refuse(failures)
    return results


def refuse(failures: dict[Machine, OffpathError]) -> None:
    """Names every machine that failed, but no DPU whose host did."""
    causes = [error for machine, error in failures.items() if machine.host not in failures]
    if causes:
        raise type(causes[0])("\noffpath: ".join(map(str, causes)))
