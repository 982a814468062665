"""A program that runs in a guest. Its output and its end are seen in shared files."""

import shlex
import signal
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.parts import ANSWER_S
from offpath.targets import jobs
from offpath.targets.vm.guest import Guest
from offpath.targets.vm.qemu import TIME_LIMIT_S

POLL_S = 0.02
GRACE_S = 15.0


class Job(jobs.Job):
    def __init__(
        self,
        guest: Guest,
        command: Sequence[str],
        log: Path,
        *,
        directory: Path = Path("/tmp"),
        environment: Mapping[str, str] = {},
        secret: str | None = None,
        is_service: bool = False,
    ) -> None:
        """Starts `command`, with `secret` as its input and its output in `log`, in a shared folder.

        The guest starts a service again whenever it boots.
        """
        super().__init__(guest.name, log, TIME_LIMIT_S)
        self.guest = guest
        self._folder = Path(tempfile.mkdtemp(dir=guest.folder / "jobs"))
        self._inside = f"/run/guest/jobs/{self._folder.name}"
        binaries = installation.binaries(guest.hardware.image.architecture)
        variables = {
            "PATH": f"{binaries}:/usr/sbin:/usr/bin:/busybox",
            "PYTHONPATH": str(installation.python_path()),
            "OFFPATH_BIN_DIR": str(binaries),
            "OFFPATH_STATE_DIR": f"/run/{self._folder.name}",
            **environment,
        }
        self._exports = shlex.join(["export", *(f"{k}={v}" for k, v in variables.items())])
        lines = [f"exec >>{shlex.quote(str(log))} 2>&1", self._exports]
        if secret is not None:
            (self._folder / "secret").write_text(secret, encoding="utf-8")
            # Only a service needs it again. Elsewhere, functions must not find it.
            lines += ["exec <<END", "$(cat secret)", "END", "" if is_service else "rm secret"]
        lines += ["echo $$ >pid", f"cd {shlex.quote(str(directory))} || exit"]
        # BusyBox's shell would take its own `ip` before the one on PATH.
        program = shlex.quote(command[0])
        lines.append(f'exec "$(which {program} || echo {program})" {shlex.join(command[1:])}\n')
        (self._folder / "run").write_text("\n".join(lines), encoding="utf-8")
        log.write_bytes(b"")
        guest.shell(f"/launch {self._inside}")
        if is_service:
            (self._folder / "service").touch()

    def _number(self, name: str) -> int | None:
        file = self._folder / name
        text = file.read_text() if file.exists() else ""
        return int(text) if text.endswith("\n") else None

    @property
    def pid(self) -> int:
        while (pid := self._number("pid")) is None:
            if self.poll() is not None and self._number("pid") is None:
                raise OffpathError(f"guest {self.guest.name} cannot write to {self.log}")
            time.sleep(POLL_S)
        return pid

    def poll(self) -> int | None:
        self.guest.check()
        return self._number("status")

    def wait(self, seconds: float) -> int | None:
        give_up = time.monotonic() + seconds
        while (status := self.poll()) is None and time.monotonic() < give_up:
            time.sleep(POLL_S)
        return status

    def is_log_complete(self) -> bool:
        return self._number("status") is not None

    def ask(self, arguments: Sequence[str]) -> tuple[int, str]:
        try:
            return self.beside(["offpathd", *arguments], ANSWER_S)
        except OffpathError:
            return 1, "the guest does not answer"

    def beside(self, command: Sequence[str], time_limit: float) -> tuple[int, str]:
        """Runs a short command in the job's environment, as `Guest.attempt` does."""
        return self.guest.attempt(f"{self._exports}; exec {shlex.join(command)}", time_limit)

    def signal(self, number: signal.Signals) -> None:
        if self.poll() is None:
            # Only the guest knows whether the id is still this job's, as it may be rebooting.
            kill = f"[ -e status ] || kill -{number.value} $(cat pid)"
            self.guest.attempt(f"cd {self._inside} && {{ {kill}; }}")

    def stop(self) -> None:
        for name in ("service", "secret"):
            (self._folder / name).unlink(missing_ok=True)
        for number in (signal.SIGTERM, signal.SIGKILL):
            self.signal(number)
            if self.wait(GRACE_S) is not None:
                return
