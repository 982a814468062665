"""A cluster's secrets. Each is made once, and kept where only its owner can read it."""

import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from offpath.base.errors import UsageError
from offpath.base.inventory import Inventory
from offpath.base.text import decode

BYTES = 32


def _is_sound(file: Path) -> bool:
    try:
        return len(bytes.fromhex(decode(file.read_bytes()))) == BYTES
    except ValueError:
        return False


def secret_file(inventory: Inventory, name: str) -> Path:
    file = inventory.state() / name
    if not file.exists():
        # Linked into place, it is whole or absent, and of two runs at once the first one wins.
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as new, suppress(FileExistsError):
            new.write(secrets.token_hex(BYTES) + "\n")
            new.flush()
            file.hardlink_to(new.name)
    if not _is_sound(file):
        raise UsageError(f"{file} is not {2 * BYTES} hexadecimal digits; delete it for a new one")
    file.chmod(0o600)
    return file
