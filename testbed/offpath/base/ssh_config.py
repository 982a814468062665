"""The user and the port that `ssh` would take for a name, which may be an alias."""

import ipaddress
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from offpath import installation

USER, PORT = "root", 22
_USUAL = b"Include ~/.ssh/config /etc/ssh/ssh_config\n"


@cache
def user_and_port(address: str, config: str | None) -> tuple[str, int]:
    """An IP address is no alias. Where the configuration names no user, it is root."""
    with suppress(ValueError):
        ipaddress.ip_address(address)
        return USER, PORT
    if not installation.which("ssh"):
        return USER, PORT
    with tempfile.NamedTemporaryFile() as file:
        # The first value that applies is taken.
        file.write(Path(config).read_bytes() if config else _USUAL)
        file.write(f"\nMatch all\nUser {USER}\n".encode())
        file.flush()
        command = ["ssh", "-G", "-F", file.name, "--", address]
        said = subprocess.run(command, capture_output=True, errors="replace").stdout
    # If that failed, so will the login, with the cause.
    found = dict(line.partition(" ")[::2] for line in said.splitlines())
    return found.get("user", USER), int(found.get("port", PORT))
