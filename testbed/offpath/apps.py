"""Apps on this machine. `offpathd` does the work, so there is one reader of manifests."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any, NoReturn

import tomli_w

from offpath import installation
from offpath.base.errors import OffpathError, UsageError

Manifest = dict[str, Any]

_notes: list[dict[Path, bytes]] = []


def _offpathd(*arguments: str, state: Path | None) -> bytes:
    is_about_programs = arguments[0] == "check"
    environment = (
        installation.users_environment() if is_about_programs else installation.environment()
    )
    if state:
        environment["OFFPATH_STATE_DIR"] = str(state)
    command = [installation.offpathd(), *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    if done.returncode != 0:
        message = done.stderr.decode(errors="replace").removeprefix("offpath: ").rstrip()
        raise (UsageError if done.returncode == UsageError.exit_code else OffpathError)(message)
    return done.stdout


def ask(*arguments: str, state: Path | None = None) -> dict[str, Any]:
    """Runs an `offpathd` command that answers in JSON."""
    answer: dict[str, Any] = json.loads(_offpathd(*arguments, state=state))
    return answer


@contextmanager
def noting() -> Iterator[dict[Path, bytes]]:
    """Collects the files that `check` accepts meanwhile, as they then are."""
    files: dict[Path, bytes] = {}
    _notes.append(files)
    try:
        yield files
    finally:
        _notes.pop()


def check(file: Path) -> Manifest:
    """The manifest in `file`, checked, with every default filled in and every path absolute."""
    manifest = ask("check", "--", str(file))
    for files in _notes:
        files[Path(file).absolute()] = Path(file).read_bytes()
    return manifest


def as_toml(manifest: Manifest) -> str:
    return tomli_w.dumps(manifest)


def status(state: Path | None = None) -> dict[str, Any]:
    return ask("status", state=state)


def set_weight(tenant: str, weight: int, state: Path | None = None) -> None:
    _offpathd("weight", "--", tenant, str(weight), state=state)


def reload(state: Path | None = None, functions: Sequence[str] = ()) -> None:
    _offpathd("reload", "--", *functions, state=state)


def by_machine(*arguments: str, state: Path | None = None) -> dict[str, Any]:
    """What `traces` or `logs` gives on each machine of the running app."""
    answer = json.loads(_offpathd(*arguments, state=state))
    return dict(answer["parts"]) if "parts" in answer else {"local": answer}


def changed(manifest: Manifest, settings: Mapping[str, Any]) -> Manifest:
    """A copy with these values, by keys such as `network.scheduler` or `functions.*.replicas`."""
    manifest = deepcopy(manifest)
    for key, value in settings.items():
        *path, last = key.split(".")
        tables = [manifest]
        for depth, name in enumerate(path):
            if (
                depth == 1
                and path[0] in {"functions", "tenants"}
                and name not in {"*", "default", *tables[0]}
            ):
                raise UsageError(f"--set {key}: the app's {path[0]} are {', '.join(tables[0])}")
            tables = [it for table in tables for it in _children(table, name, key)]
        for table in tables:
            table[last] = value
    return manifest


def _children(table: Any, name: str, key: str) -> list[Any]:
    if name == "*" and isinstance(table, dict | list):
        found = list(table.values() if isinstance(table, dict) else table)
    else:
        found = [table.setdefault(name, {})] if isinstance(table, dict) else [None]
    if not all(isinstance(it, dict) or name == "routes" for it in found):
        raise UsageError(f"--set {key}: `{name}` is no table of the manifest")
    return found


def describe_workers(gateway: dict[str, Any]) -> str:
    """A line about the `gateway` of a status."""
    parts = ["gateway workers: {serving} serving (from {min} to {max})".format(**gateway)]
    if gateway["retiring"]:
        parts.append(f"{gateway['retiring']} retiring")
    if gateway["utilisation"] is not None:
        parts.append(f"{gateway['utilisation']:.0%} useful CPU")
    return ", ".join(parts)


def describe_replicas(function: dict[str, Any]) -> str:
    """A line about one of the `elastic` of a status."""
    parts = ["{name} ({start}): {serving} serving (from {min} to {max})".format(**function)]
    parts += [f"{function[it]} {it}" for it in ("starting", "stopping") if function[it]]
    return ", ".join(parts)


def announcing(name: str) -> list[str]:
    """The options of `offpathd up` that show an app in this user's dashboard."""
    from offpath.base import discovery

    file = discovery.announcement(name)
    return [f"--announce={file}"] if file else []


def become_supervisor(file: Path, listen: str | None) -> NoReturn:
    """Replaces this process, so that signals sent to `offpath up` reach the supervisor itself."""
    options = [f"--listen={listen}"] if listen else []
    arguments = ["offpathd", "up", *options, *announcing("app"), "--", str(file)]
    os.execve(installation.offpathd(), arguments, installation.users_environment())
