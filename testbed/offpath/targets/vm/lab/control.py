"""`offpath vm up` and `down`, and the flashing of a virtual DPU."""

import fcntl
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import tomli_w

from offpath import installation
from offpath.base import ssh
from offpath.base.errors import OffpathError, UsageError
from offpath.base.inventory import Inventory
from offpath.base.processes import tail
from offpath.provision.bfb import contents
from offpath.provision.image import build, roles
from offpath.provision.image.spec import Spec
from offpath.targets.vm.lab import plan

BOOT_S = 900
#: What every image prints once its SSH server has started.
_HOST_KEY = b"(ED25519)"


def _say(news: str) -> None:
    print(f"offpath: {news}", file=sys.stderr, flush=True)


def _ask(folder: Path, order: str) -> None:
    # A socket's path is short, and the folder's may not be.
    place = os.open(folder, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as lines:
            connection.connect(f"/proc/self/fd/{place}/{plan.SOCKET}")
            connection.sendall(f"{order}\n".encode())
            if complaint := lines.read():
                raise OffpathError(complaint)
    except (FileNotFoundError, ConnectionRefusedError):
        raise UsageError(f"no lab is up in {folder}; `offpath vm up` boots one") from None
    finally:
        os.close(place)


def _await(is_done: Callable[[], bool], folder: Path, names: Sequence[str]) -> None:
    give_up = time.monotonic() + BOOT_S
    while not is_done():
        if time.monotonic() > give_up:
            raise OffpathError(
                f"{', '.join(names)} did not boot in {BOOT_S} s; see the consoles in {folder}"
            )
        time.sleep(1)


def _await_boot(folder: Path, names: Sequence[str]) -> None:
    def have_booted() -> bool:
        _ask(folder, "check")
        return all(_HOST_KEY in (folder / it / "console").read_bytes() for it in names)

    _await(have_booted, folder, names)


@contextmanager
def _claim(folder: Path) -> Iterator[IO[bytes]]:
    """The lock lasts for as long as anybody has that file open."""
    if (
        folder.exists()
        and not (folder / plan.LOCK).exists()
        and (not folder.is_dir() or any(folder.iterdir()))
    ):
        raise UsageError(f"{folder} holds something else than a lab; name a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    # Whoever can enter it can log in to the guests, and end them.
    folder.chmod(0o700)
    with (folder / plan.LOCK).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"a lab is up in {folder} already; `offpath vm down` ends it"
            ) from None
        yield lock


def _describe(folder: Path) -> Inventory:
    identity = folder / plan.IDENTITY
    if not identity.exists():
        make = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "offpath-vm", "-f", identity]
        subprocess.run([str(it) for it in make], check=True)
    key = identity.with_suffix(".pub").read_text().strip()
    (folder / plan.INVENTORY).write_text(
        tomli_w.dumps(plan.inventory(folder, key)), encoding="utf-8"
    )
    inventory = Inventory(folder / plan.INVENTORY)
    for machine in inventory.machines.values():
        (folder / machine.name).mkdir(exist_ok=True)
        # They run from RAM, and have new ones.
        ssh.forget_host_key(inventory, machine)
    return inventory


def _load(bfb: Path, dpu: Path) -> None:
    with contents.opened(bfb) as packed:
        packed.extract(dpu)


def up(folder: Path) -> Path:
    """Returns the inventory, once every machine has booted."""
    folder = folder.resolve()
    with _claim(folder) as lock:
        inventory = _describe(folder)
        for name, formats in {"worker": ["netboot"], "virtual": []}.items():
            spec = Spec(role=roles.find(name, inventory), inventory=inventory, formats=formats)
            build.build(spec, folder / "images" / name)
        for dpu in inventory.with_role("dpu"):
            _load(folder / "images/virtual/virtual.bfb", folder / dpu.name)
        (folder / plan.SOCKET).unlink(missing_ok=True)
        _say("booting two servers and their DPUs; a few minutes on two cores")
        with (folder / "lab.log").open("wb") as log:
            holder = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__)],
                cwd=folder,
                env=installation.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    try:
        _await(
            lambda: holder.poll() is not None or (folder / plan.SOCKET).exists(),
            folder,
            ["the lab"],
        )
        if holder.poll() is not None:
            raise OffpathError(f"the lab did not start:\n{tail(folder / 'lab.log')}")
        _await_boot(folder, list(inventory.machines))
    except BaseException:
        holder.terminate()
        holder.wait()
        raise
    return inventory.file


def down(folder: Path) -> None:
    """Returns once the guests have ended."""
    if not (folder / plan.LOCK).is_file():
        raise UsageError(f"{folder} holds no lab; name the folder that `offpath vm up` was given")
    with suppress(UsageError), (folder / plan.LOCK).open("rb") as lock:
        _ask(folder, "down")
        fcntl.flock(lock, fcntl.LOCK_SH)


def is_dpu(rshim: Path) -> bool:
    """Whether an inventory's `rshim` stands for a DPU of a lab on this machine."""
    return (rshim.parent / plan.LOCK).is_file()


def flash(bfb: Path, rshim: Path, waits: bool) -> str:
    """Resets that DPU, and boots what the BFB holds. Its firmware, if it has any, is not used."""
    _ask(rshim.parent, "check")
    _load(bfb, rshim)
    _ask(rshim.parent, f"boot {rshim.name}")
    if not waits:
        return f"{rshim.name} has taken {bfb}"
    _await_boot(rshim.parent, [rshim.name])
    return f"{rshim.name} is up"
