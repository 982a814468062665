"""A card's rshim: the files `boot` and `misc` that Mellanox/rshim-user-space serves.

Each access is a line of shell in a process of its own. That works alike here and over SSH, on a BMC
with BusyBox too, and a write that never returns cannot hang us.
"""

import os
import re
import select
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from offpath.base.errors import OffpathError, UsageError

ANSWER_SECONDS = 30
_TICK_SECONDS = 0.2
_NO_RSHIM, _SSH_FAILED = 66, 255
_CURES = {
    "timed out": "the card stopped reading; raise --stall-timeout, or see why on its console",
    "busy": "another program is flashing this card",
    "Invalid argument": "another back end has taken the rshim",
    "not permitted": "the card is in secure NIC mode",
    "sudo": "the rshim is root's; be root, or have sudo ask for no password (`sudo -v`)",
}


@dataclass(frozen=True)
class Status:
    settings: dict[str, str]
    log: list[str]

    @classmethod
    def parse(cls, text: str) -> "Status":
        head, _, log = text.partition("Log Messages")
        settings = dict(re.findall(r"^([A-Z_]+) +(.*\S)", head, re.MULTILINE))
        # The card writes these, and they go to the user's terminal.
        lines = (re.sub(r"[^ -~]", "", line).strip() for line in log.splitlines())
        return cls(settings, [line for line in lines if line.strip("-")])

    def number(self, key: str) -> int | None:
        found = re.match(r"\d+", self.settings.get(key, ""))
        return int(found[0]) if found else None


@dataclass(frozen=True)
class Rshim:
    folder: str
    # The machine that has it and the `ssh` command that leads there, unless it is this one.
    host: str | None = None
    ssh: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.folder} on {self.host}" if self.host else self.folder

    def status(self, **settings: int) -> Status:
        """Changes these settings, but for those that the driver is too old to know, then reads."""
        writes = [f"echo {key} {value} >misc 2>/dev/null;" for key, value in settings.items()]
        process = self._start(" ".join([*writes, "cat misc"]), subprocess.DEVNULL, subprocess.PIPE)
        try:
            text, complaint = process.communicate(timeout=ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            raise OffpathError(f"{self} did not answer in {ANSWER_SECONDS} s") from None
        finally:
            _end(process)
        self._check(process.returncode, complaint)
        return Status.parse(text.decode(errors="replace"))

    def push(
        self, chunks: Iterable[bytes], time_limit: float, watch: Callable[[int, float], None]
    ) -> None:
        """Resets the card and feeds it. `watch` gets the bytes sent and the seconds stalled."""
        sent, moved = 0, time.monotonic()

        def tick() -> None:
            watch(sent, stalled := time.monotonic() - moved)
            if stalled > time_limit:
                raise OffpathError(f"{self} timed out: {_CURES['timed out']}")

        with tempfile.TemporaryFile() as complaints:
            # Older drivers answer EINTR while the card is not reading, and dd tries again.
            process = self._start("exec dd of=boot bs=65536", subprocess.PIPE, complaints.fileno())
            assert process.stdin
            pipe = process.stdin.fileno()
            os.set_blocking(pipe, False)
            try:
                with suppress(BrokenPipeError), process.stdin:
                    for chunk in chunks:
                        rest = memoryview(chunk)
                        while rest:
                            if select.select([], [pipe], [], _TICK_SECONDS)[1]:
                                count = os.write(pipe, rest)
                                rest, sent, moved = rest[count:], sent + count, time.monotonic()
                            tick()
                while not _has_ended(process, _TICK_SECONDS):
                    tick()
            finally:
                _end(process)
            complaints.seek(0)
            self._check(process.returncode, complaints.read())

    def _start(self, script: str, stdin: int, output: int) -> "subprocess.Popen[bytes]":
        # The test also keeps a mistyped folder from gaining files with these names.
        script = (
            f"cd -- {shlex.quote(self.folder)} && [ -e misc ] && [ -e boot ] || exit {_NO_RSHIM}; "
            "[ -w misc ] && [ -w boot ] || sudo='sudo -n'; "
            f"exec ${{sudo-}} env LC_ALL=C sh -c {shlex.quote(script)}"
        )
        command = ["sh", "-c", script]
        if self.ssh:
            command = [*self.ssh, shlex.join(command)]
        try:
            return subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output)
        except FileNotFoundError:
            raise OffpathError(f"{command[0]} is not installed; install it") from None

    def _check(self, code: int, complaint: bytes) -> None:
        if code == 0:
            return
        lines = complaint.decode(errors="replace").splitlines()
        said = "; ".join(it for it in lines if not re.search(r"records (in|out)|copied", it))
        if code == _SSH_FAILED and self.ssh:
            raise OffpathError(f"cannot reach {self.host} over SSH: {said}")
        if code == _NO_RSHIM:
            raise UsageError(
                f"there is no rshim at {self}; start its driver with `systemctl start rshim`. "
                "If its journal says 'another backend already attached', the card's BMC or "
                "a USB cable has the rshim: stop the driver there, or flash from there"
            )
        cure = next((f"; {cure}" for words, cure in _CURES.items() if words in said), "")
        raise OffpathError(f"{self} failed: {said or f'exit status {code}'}{cure}")


def _has_ended(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _end(process: "subprocess.Popen[bytes]") -> None:
    # sudo passes SIGTERM on. No signal frees a process from a driver that hangs, so do not wait.
    for stop in (process.terminate, process.kill):
        with suppress(PermissionError):
            stop()
        if _has_ended(process, 1):
            return
