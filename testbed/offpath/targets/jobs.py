"""Programs that run on other machines, whose output arrives in files on this one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from offpath.base.processes import await_that

T = TypeVar("T")


class Job(ABC):
    def __init__(self, machine: str, log: Path, time_limit: float) -> None:
        """`time_limit` is how many seconds anything may take on that machine."""
        self.machine, self.log, self.time_limit, self._read = machine, log, time_limit, 0

    @abstractmethod
    def poll(self) -> int | None:
        """Its exit status, once it has ended."""

    @abstractmethod
    def is_log_complete(self) -> bool: ...

    @abstractmethod
    def ask(self, arguments: Sequence[str]) -> tuple[int, str]:
        """Runs `offpathd` on the job's state directory. Returns its exit status and its output."""

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def new_lines(self) -> list[str]:
        """The lines that it has finished since the last call."""
        is_complete = self.is_log_complete()
        with self.log.open("rb") as log:
            log.seek(self._read)
            new = log.read()
        new = new if is_complete else new[: new.rfind(b"\n") + 1]
        self._read += len(new)
        return new.decode(errors="replace").splitlines()


def await_jobs(name: str, jobs: Sequence[Job], what: str, probe: Callable[[], T | None]) -> T:
    """Waits for `probe` to find something, for as long as all of `jobs` run."""
    by_place = {f" on {job.machine}": job for job in jobs}

    def ended() -> list[str]:
        return [place for place, job in by_place.items() if job.poll() is not None]

    logs = {place: job.log for place, job in by_place.items()}
    return await_that(probe, (name, what), logs, ended, max(job.time_limit for job in jobs))


def await_output(name: str, jobs: Sequence[Job], pattern: str) -> str:
    """Waits for one of `jobs` to print a match of `pattern`. Returns its first group."""

    def search() -> re.Match[str] | None:
        return next(filter(None, (re.search(pattern, job.output()) for job in jobs)), None)

    return await_jobs(name, jobs, f"print {pattern!r}", search)[1]
