"""An rshim with a card behind it, on FUSE as the real one is on CUSE.

It follows rshim_boot_open and rshim_boot_write in src/rshim.c of Mellanox/rshim-user-space 2.8,
the `misc` handlers in src/rshim_fuse.c, and src/rshim_log.c. With `old` it follows 2.0.20, which
answers EINTR during a stall, and it lacks CLEAR_ON_READ, as still earlier versions do.
"""

import errno
import json
import os
import stat
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from harness import eventually

FIRMWARE_LOG = ["INFO[BL2]: start", "INFO[BL2]: DDR POST passed", "INFO[UEFI]: eMMC init"]
READY_LOG = ["INFO[MISC]: Offpath image", "INFO[MISC]: Linux up", "INFO[MISC]: DPU is ready"]


@dataclass
class Card:
    generation: int = 2
    drop_mode: int = 0
    locked_mode: int = 0
    bf_mode: str = "DPU mode"
    boot_timeout: int = 300
    is_boot_open: bool = False
    old: bool = False
    # The card stops reading at this byte, for so long. A driver that `hangs` never gives up.
    stall_at: int | None = None
    stall_seconds: float = 1e9
    hangs: bool = False
    # The previous system's log, and whether a reset wipes it.
    log: list[str] = field(default_factory=lambda: FIRMWARE_LOG + READY_LOG)
    keeps_log: bool = False
    # What it logs once it has the stream: one list between each two reads of `misc`.
    boots: list[list[str]] = field(default_factory=lambda: [READY_LOG])


class Driver:
    use_ns = True

    def __init__(self, card, received):
        self.card, self.received = card, received
        self.display_level = self.clear_on_read = self.skip_boot_reset = 0
        self.unread, self.to_log = set(), []
        self.handles = iter(range(1, 1 << 30))

    def getattr(self, path, handle=None):
        if path not in ("/", "/boot", "/misc"):
            raise OSError(errno.ENOENT, path)
        return {"st_mode": stat.S_IFDIR | 0o755 if path == "/" else stat.S_IFREG | 0o600}

    def truncate(self, path, length, handle=None):
        return 0

    def open(self, path, flags):
        handle, card = next(self.handles), self.card
        if path == "/misc":
            self.unread.add(handle)
            return handle
        refusals = errno.EINVAL, errno.EPERM, errno.EBUSY
        states = card.drop_mode, card.locked_mode, card.is_boot_open
        for state, refusal in zip(states, refusals, strict=True):
            if state:
                raise OSError(refusal, path)
        # This is the reset.
        card.is_boot_open, self.taken, self.moved = True, 0, time.monotonic()
        card.log = (card.log if card.keeps_log else []) + FIRMWARE_LOG
        self.received.write_bytes(b"")
        return handle

    def release(self, path, handle):
        if path == "/boot":
            self.card.is_boot_open = False
            self.to_log = list(self.card.boots) if self.card.stall_at is None else []
        return 0

    def write(self, path, data, offset, handle):
        return self._boot_write(data) if path == "/boot" else self._misc_write(data)

    def read(self, path, size, offset, handle):
        # Only the first read of an open file gives anything.
        if handle not in self.unread:
            return b""
        self.unread.remove(handle)
        return self._misc_text().encode()[:size]

    def _boot_write(self, data):
        card = self.card
        while self.taken == card.stall_at:
            stalled = time.monotonic() - self.moved
            if stalled > card.stall_seconds:
                card.stall_at = None
            elif stalled > card.boot_timeout and not card.hangs:
                raise OSError(errno.ETIMEDOUT, "boot")
            else:
                time.sleep(0.01)
                if card.old:
                    raise OSError(errno.EINTR, "boot")
        if card.stall_at is not None:
            data = data[: card.stall_at - self.taken]
        with self.received.open("ab") as received:
            self.taken += received.write(data)
        self.moved = time.monotonic()
        return len(data)

    def _misc_write(self, data):
        match data.decode().split():
            case ["DISPLAY_LEVEL", value]:
                self.display_level = int(value)
            case ["BOOT_TIMEOUT", value]:
                self.card.boot_timeout = int(value)
            case ["BOOT_RESET_SKIP", value]:
                self.skip_boot_reset = int(value)
            case ["CLEAR_ON_READ", value] if not self.card.old:
                self.clear_on_read = int(value)
            case _:
                raise OSError(errno.EINVAL, "misc")
        return len(data)

    def _misc_text(self):
        card = self.card
        third = card.generation == 3
        rows = {
            "DISPLAY_LEVEL": f"{self.display_level} (0:basic, 1:advanced, 2:log)",
            "BF_MODE": third and card.bf_mode,
            "BOOT_MODE": f"{int(not card.is_boot_open)} (0:rshim, 1:emmc, 2:emmc-boot-swap)",
            "BOOT_TIMEOUT": f"{card.boot_timeout} (seconds)",
            "DROP_MODE": f"{card.drop_mode} (0:normal, 1:drop)",
            "SW_RESET": "0 (1: reset)",
            "DEV_NAME": "pcie-0000:03:00.2",
            "DEV_INFO": f"BlueField-{card.generation}(Rev 1)",
            "OPN_STR": "N/A",
            "SECURE_NIC_MODE": third and f"{card.locked_mode} (0:no, 1:yes)",
            "FORCE_CMD": "0 (1: send Force command)",
            "CLEAR_ON_READ": self.display_level == 1 and f"{self.clear_on_read} (0:no, 1:yes)",
        }
        lines = [f"{key:16}{value}" for key, value in rows.items() if value]
        if self.display_level == 2:
            lines += ["-" * 39, "             Log Messages", "-" * 39]
            lines += [f" {line}" for line in card.log]
            card.log = [] if self.clear_on_read else card.log
            card.log += self.to_log.pop(0) if self.to_log else []
        return "".join(f"{line}\n" for line in lines)


class MockRshim:
    """Mounted at `folder` while it is entered."""

    def __init__(self, folder, **card):
        self.folder, self._card = folder, Card(**card)
        self._received = folder.with_name(f"{folder.name}.received")

    def __enter__(self):
        self.folder.mkdir()
        arguments = [self.folder, self._received, json.dumps(asdict(self._card))]
        self._server = subprocess.Popen([sys.executable, __file__, *arguments])
        eventually(lambda: self._server.poll() is not None or os.path.ismount(self.folder))
        assert self._server.poll() is None, "the mock needs root and /dev/fuse"
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    @property
    def received(self):
        """What the card has read since its reset, or None if it was not reset."""
        return self._received.read_bytes() if self._received.exists() else None

    @property
    def misc(self):
        return (self.folder / "misc").read_text()


if __name__ == "__main__":
    from mfusepy import FUSE

    folder, received, card = sys.argv[1:]
    driver = Driver(Card(**json.loads(card)), Path(received))
    FUSE(driver, folder, foreground=True, direct_io=True, allow_other=True)
