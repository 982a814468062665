"""Where this installation keeps its binaries and examples: in a checkout, or as Nix says."""

import os
import shutil
import sys
from pathlib import Path
from typing import Literal

from offpath.errors import OffpathError

Architecture = Literal["amd64", "arm64"]


def root() -> Path:
    """The folder with `examples/` and the lock files."""
    return Path(os.environ.get("OFFPATH_ROOT") or Path(__file__).resolve().parents[2])


def binaries(architecture: Architecture = "amd64") -> Path:
    """This machine's own, or those that it has cross-compiled for a DPU."""
    if architecture == "arm64":
        return root() / "target/aarch64-unknown-linux-gnu/release"
    return Path(os.environ.get("OFFPATH_BIN_DIR") or root() / "target/release")


def search_path() -> str:
    """PATH for all that Offpath starts. `python3` on it can import `offpath.function`."""
    ours = [binaries(), Path(sys.executable).parent, root() / "target/tools/bin"]
    # Debian keeps nginx and haproxy in sbin, which is not on an ordinary user's PATH.
    return os.pathsep.join([*map(str, ours), os.environ.get("PATH", os.defpath), "/usr/sbin"])


def environment() -> dict[str, str]:
    return {**os.environ, "PATH": search_path()}


def which(program: str) -> str | None:
    return shutil.which(program, path=search_path())


def program(name: str) -> str:
    """The path of one of the stack's own."""
    if found := which(name):
        return found
    raise OffpathError(f"{name} is not in {binaries()} or on PATH; ./offpath builds it")


def offpathd() -> str:
    return program("offpathd")


def example(name: str) -> Path:
    return root() / "examples" / name / "app.toml"
