"""Boots a card from a BFB. Opening its rshim's `boot` resets it, so every check comes before."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from offpath.base.errors import OffpathError, UsageError
from offpath.base.progress import progress
from offpath.provision.bfb import contents
from offpath.provision.bfb.contents import Contents
from offpath.provision.bfb.devices import DEVICES, Device
from offpath.provision.bfb.rshim import Rshim, Status

_MIB = 1 << 20
_POLL_SECONDS = 1
_NOTICE_SECONDS = 3
# The driver times a stall itself. Our own clock, for when the driver or the link hangs, leaves it
# this long to speak first.
_GRACE_SECONDS = 5
_READY = re.compile("Linux up|DPU is ready")
_FAILED = re.compile(r"CRITICAL ERROR|Installation failed|In Enhanced NIC mode|^PANIC\(")
# dpu-images/bluefield/offpath-ready logs this.
_OURS = "Offpath image"


@dataclass(frozen=True)
class Options:
    yes: bool
    install: bool
    wait: bool
    stall_seconds: int
    boot_seconds: int


def flash(path: Path, rshim: Rshim, options: Options) -> str:
    """Returns how it ended."""
    with contents.opened(path) as bfb:
        _check_file(bfb, options.install)
        card = _check_card(bfb, rshim, rshim.status())
        _say(f"This resets the {card.title} at {rshim}, and its host loses the card's ports.")
        _say(_effect(bfb))
        if not options.yes:
            _confirm()
        # The question may have stood for long.
        _check_card(bfb, rshim, found := rshim.status())
        with _prepared(rshim, found, options.stall_seconds) as old_log:
            _send(bfb, rshim, options.stall_seconds)
            if not options.wait:
                return f"the {card.title} at {rshim} has taken {path}"
            log = _await_boot(rshim, old_log, options.boot_seconds)
    if bfb.packed_for and not any(_OURS in line for line in log):
        _say(
            "What came up is not one of Offpath's images. If you sent one, the firmware refused it "
            "and started the system on its disk; Secure Boot does that."
        )
    return f"the {card.title} at {rshim} is up"


def _check_file(bfb: Contents, install: bool) -> None:
    if fault := bfb.fault():
        raise UsageError(f"{bfb.path} {fault}")
    if bfb.installs_on and not install:
        raise UsageError(
            f"{bfb.path} erases the card's {bfb.installs_on} and installs itself there; "
            "add --install to allow that"
        )
    if bfb.updates and not install:
        raise UsageError(
            f"{bfb.path} carries firmware updates ({', '.join(bfb.updates)}), as NVIDIA's "
            "installers do, which also erase the card's disk; add --install to allow that"
        )
    if install and bfb.packed_for and not (bfb.installs_on or bfb.updates):
        raise UsageError(
            f"{bfb.path} only runs from RAM; pack it with --install, or flash it without"
        )


def _check_card(bfb: Contents, rshim: Rshim, status: Status) -> Device:
    # First, since in this mode the driver cannot ask the card anything.
    if status.number("DROP_MODE"):
        raise UsageError(
            f"{rshim} is in drop mode: another back end, such as the card's BMC, owns the rshim; "
            f"flash from there, or ask for it with `echo FORCE_CMD 1 >{rshim.folder}/misc`"
        )
    if status.number("SECURE_NIC_MODE"):
        raise UsageError(f"{rshim} is locked by secure NIC mode; flash from the card's BMC")
    if status.settings.get("BF_MODE") == "NIC mode":
        raise UsageError(
            f"the card at {rshim} is in NIC mode, in which its cores run no system; switch it with "
            "`mlxconfig -d DEVICE set INTERNAL_CPU_OFFLOAD_ENGINE=0`, then cycle the power"
        )
    model = status.settings.get("DEV_INFO", "").partition("(")[0]
    card = next((device for device in DEVICES if device.title == model), None)
    if not card:
        raise UsageError(
            f"{rshim} reports {model or 'no DEV_INFO'}; only a BlueField-2 or -3 can be flashed"
        )
    if fault := bfb.fault(card):
        raise UsageError(f"{bfb.path} {fault}")
    return card


def _effect(bfb: Contents) -> str:
    if bfb.installs_on:
        return f"It ERASES the card's {bfb.installs_on} and installs {bfb.path} there."
    if bfb.packed_for and not bfb.updates:
        return f"{bfb.path} will run from RAM, until the next reset."
    return f"{bfb.path} is not wholly Offpath's: it may ERASE the card's disk and update firmware."


def _confirm() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("there is no terminal to ask on; add --yes to reset the card")
    print("Go on? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise OffpathError("the card was left alone")


@contextmanager
def _prepared(rshim: Rshim, found: Status, stall_seconds: int) -> Iterator[list[str]]:
    """Sets the driver up and back. Gives what an old one, which clears no log, has kept."""
    before = {key: found.number(key) for key in ("DISPLAY_LEVEL", "BOOT_TIMEOUT")}
    try:
        # The log must not fill up, nor still say that the previous system is ready.
        rshim.status(DISPLAY_LEVEL=2, CLEAR_ON_READ=1)
        yield rshim.status(BOOT_TIMEOUT=stall_seconds, BOOT_RESET_SKIP=0).log
    finally:
        with suppress(OffpathError):
            rshim.status(CLEAR_ON_READ=0, **{k: v for k, v in before.items() if v is not None})


def _send(bfb: Contents, rshim: Rshim, stall_seconds: int) -> None:
    total, shown, noticed, reached = -(-bfb.whole.size // _MIB), -1, -1, 0

    def watch(sent: int, stalled: float) -> None:
        nonlocal shown, noticed, reached
        reached = sent
        if sent // _MIB > shown:
            update(shown := sent // _MIB, total)
        if stalled > _NOTICE_SECONDS and noticed != sent:
            noticed = sent
            _say(f"The card has paused, as between boot stages; waiting up to {stall_seconds} s.")

    try:
        with progress(f"{bfb.path.name} (MiB)") as update:
            rshim.push(bfb.whole.chunks(), stall_seconds + _GRACE_SECONDS, watch)
    except (OffpathError, KeyboardInterrupt) as error:
        _say(
            f"Stopped after at most {reached} of {bfb.whole.size} bytes. If the card was reset, "
            f"flash again, or start its disk's system with `echo SW_RESET 1 >{rshim.folder}/misc`."
        )
        if isinstance(error, OffpathError):
            with suppress(OffpathError):
                for line in rshim.status().log:
                    _say(line)
        raise
    _say(f"Sent {bfb.whole.size} bytes.")


def _await_boot(rshim: Rshim, seen: list[str], seconds: int) -> list[str]:
    give_up, log, trouble = time.monotonic() + seconds, [], ""
    pause = _POLL_SECONDS / 16
    while True:
        try:
            # Over USB the rshim is gone during a reset, and comes back with its defaults.
            now, trouble = rshim.status(DISPLAY_LEVEL=2, CLEAR_ON_READ=1).log, ""
        except OffpathError as error:
            now, trouble = seen, f" ({error})"
        fresh = now[len(seen) :] if now[: len(seen)] == seen else now
        seen = now
        log += fresh
        for line in fresh:
            _say(line)
        if failure := next(filter(_FAILED.search, fresh), None):
            raise OffpathError(f"the card failed: {failure}; see {rshim.folder}/console")
        if any(map(_READY.search, fresh)):
            return log
        if time.monotonic() > give_up:
            raise OffpathError(
                f"the card took the file but did not say in {seconds} s that it is up{trouble}; "
                f"see {rshim.folder}/console, or raise --boot-timeout. "
                "A kernel without mlxbf-bootctl cannot say so: use --no-wait"
            )
        time.sleep(pause := min(2 * pause, _POLL_SECONDS))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
