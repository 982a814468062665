"""Where this installation keeps its files: in a checkout, in the wheel, or as Nix says."""

import hashlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

from offpath.base.errors import OffpathError

Architecture = Literal["amd64", "arm64"]
#: The files of this package that functions import.
LIBRARY = ["__init__.py", "base/__init__.py", "base/errors.py", "function/*.py", "verbs/*.py"]
_BUNDLE = Path(__file__).resolve().with_name("bundled")


def root() -> Path:
    """The folder with `examples/` and the lock files."""
    own = _BUNDLE if _BUNDLE.is_dir() else Path(__file__).resolve().parents[2]
    return Path(os.environ.get("OFFPATH_ROOT") or own)


def is_wheel() -> bool:
    return root() == _BUNDLE


def build_root() -> Path:
    """Where `ci/setup` has its `target/`. An installed folder may not be the user's to write."""
    if not is_wheel() and not store():
        return root()
    return cache()


def tools() -> Path:
    """Debian's packages, unpacked."""
    return build_root() / "target/tools"


def binaries(architecture: Architecture = "amd64") -> Path:
    """This machine's own, or those that it has cross-compiled for a DPU."""
    profile = os.environ.get("OFFPATH_PROFILE") or "release"
    if architecture == "arm64":
        cross = root() / "target/aarch64-unknown-linux-gnu" / profile
        return Path(os.environ.get("OFFPATH_DPU_BIN_DIR") or cross)
    return Path(os.environ.get("OFFPATH_BIN_DIR") or root() / "target" / profile)


def guests() -> Path:
    """The kernels and userlands of the vm target."""
    return Path(os.environ.get("OFFPATH_GUESTS") or root() / "target/vm")


def store() -> Path | None:
    """Nix's, if this installation is in it. Its programs need the rest of it."""
    return Path(given) if (given := os.environ.get("OFFPATH_STORE")) else None


def python_path() -> Path:
    """The folder that holds this package."""
    return Path(__file__).parents[1]


def search_path() -> str:
    """PATH for all that Offpath starts. `python3` on it can import `offpath.function`."""
    ours = [binaries(), Path(sys.executable).parent, tools() / "bin"]
    # Debian keeps nginx and haproxy in sbin, which is not on an ordinary user's PATH.
    return os.pathsep.join([*map(str, ours), os.environ.get("PATH", os.defpath), "/usr/sbin"])


def cache() -> Path:
    given = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (given if given.is_absolute() else Path.home() / ".cache") / "offpath"


def _library() -> Path:
    """A folder with the function library, and none of the packages beside an installed one."""
    if not is_wheel() and not store():
        return python_path()
    sources = [it for name in LIBRARY for it in sorted(Path(__file__).parent.glob(name))]
    folder = (
        cache()
        / "library"
        / hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    )
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as new:
            for source in sources:
                copy = Path(new, "all", source.relative_to(python_path()))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, copy)
            # Another process may have been quicker.
            with suppress(OSError):
                Path(new, "all").rename(folder)
    return folder


def users_environment() -> dict[str, str]:
    """For the user's functions. Their `python3` can import the library.

    It is that of an active environment. Failing one, it is that of the environment which Offpath is
    installed in, or for a checkout the one on PATH.
    """
    ours = environment()
    active = [f"{it}/bin" for it in map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX")) if it]
    if not active and (is_wheel() or store()):
        return ours
    path = [str(binaries()), *active, os.environ.get("PATH", os.defpath), ours["PATH"]]
    modules = filter(None, [os.environ.get("PYTHONPATH"), str(_library())])
    return ours | {"PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(modules)}


def environment() -> dict[str, str]:
    shim = build_root() / "target/lib/liboffpath_dpdk.so"
    dpdk = {"OFFPATH_DPDK_LIBRARY": str(shim)} if is_wheel() and shim.is_file() else {}
    return {**dpdk, **os.environ, "PATH": search_path()}


def which(program: str) -> str | None:
    return shutil.which(program, path=search_path())


def program(name: str) -> str:
    """The path of one of the stack's own."""
    if found := which(name):
        return found
    raise OffpathError(f"{name} is not built in {binaries()}; `offpath doctor` says what builds it")


def offpathd() -> str:
    return program("offpathd")


def example(name: str) -> Path:
    return root() / "examples" / name / "app.toml"
