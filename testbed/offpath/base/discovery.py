"""How one user's dashboard, apps and runs find one another, whichever starts first."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from offpath.base.errors import OffpathError

#: Names the inbox of a dashboard that runs as a service.
SYSTEM_FILE = Path("/etc/offpath/prometheus")


def folder() -> Path:
    """Makes it if need be."""
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or "/nonexistent")
    if chosen := os.environ.get("OFFPATH_DASHBOARD_DIR"):
        path = Path(chosen).absolute()
    elif runtime.exists() and runtime.stat().st_uid == os.geteuid():
        path = runtime / "offpath-dashboard"
    else:
        path = Path(f"/tmp/offpath-dashboard-{os.geteuid()}")
    cure = "set OFFPATH_DASHBOARD_DIR to another directory"
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Its owner could have our samples sent anywhere.
        if path.stat().st_uid != os.geteuid():
            raise OffpathError(f"{path} belongs to another user; {cure}")
        (path / "targets").mkdir(exist_ok=True)
    except OSError as error:
        raise OffpathError(f"cannot use {path}: {error.strerror}; {cure}") from error
    return path


def targets() -> Path:
    """The folder of files for Prometheus's file-based discovery."""
    return folder() / "targets"


def _is_alive(pid: str) -> bool:
    return pid.isdigit() and Path("/proc", pid).exists()


def prune() -> None:
    """Removes the announcements of processes that were killed."""
    for file in targets().iterdir():
        if not _is_alive(file.name.partition("-")[0]):
            file.unlink(missing_ok=True)


def announcement(name: str) -> Path | None:
    """Where an app that ends with this process may announce its metrics, if anywhere."""
    with suppress(OffpathError, OSError):
        prune()
        return targets() / f"{os.getpid()}-{re.sub(r'[^A-Za-z0-9]', '_', name)[:64]}.json"
    return None


def announce_run(directory: Path) -> None:
    with suppress(OffpathError, OSError):
        link = folder() / f"run.{os.getpid()}"
        link.symlink_to(directory.absolute())
        link.replace(folder() / "run")


def latest_run() -> Path | None:
    """The folder of the run that this user has started last."""
    return path.resolve() if (path := folder() / "run").exists() else None


@contextmanager
def publish(url: str) -> Iterator[None]:
    """Has runs send their samples to `url`, while this process lives."""
    file = folder() / "prometheus"
    file.with_suffix(".new").write_text(f"{os.getpid()} {url}\n")
    file.with_suffix(".new").replace(file)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)


def prometheus() -> str | None:
    """The URL that samples go to."""
    if chosen := os.environ.get("OFFPATH_PROMETHEUS"):
        return chosen
    with suppress(OffpathError, OSError, ValueError):
        pid, url = (folder() / "prometheus").read_text().split()
        if _is_alive(pid):
            return url
    with suppress(OSError):
        return SYSTEM_FILE.read_text().strip() or None
    return None
