"""What a worker must fetch to run the image transformer, as a tar file for each back end."""

import importlib.util
import re
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.lab import lambdas, load
from offpath.targets import Target

from . import backends

#: `sys.executable` may be a wrapper.
PYTHON = Path("/proc/self/exe").resolve()
#: Of Python's own folder, what a slim image leaves out too.
_LEFT_OUT = ["site-packages", "test", "config-3*", "*.opt-[12].pyc"]


def _pack(target: Target, archive: Path, files: Mapping[str, Path]) -> Path:
    """`files` gives the source of each path. Times are kept, so that bytecode stays valid."""
    stage = archive.with_suffix(".links")
    for name, source in files.items():
        link = stage / name.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    # A source may be read-only, and its unpacked copy is removed again.
    options = ["--dereference", "--mode=u+w", *(f"--exclude={it}" for it in _LEFT_OUT)]
    target.run(["tar", "--create", f"--file={archive}", *options, f"--directory={stage}", "."])
    return archive


def _service(target: Target) -> dict[str, Path]:
    spec = importlib.util.find_spec("numpy")
    if not (spec and spec.origin):
        raise OffpathError("the Python service needs numpy; install it")
    package = Path(spec.origin).resolve().parent
    files = {f"app/{it.name}": it for it in (package, package.with_suffix(".libs")) if it.exists()}
    return files | {"app/service.py": Path(target.write("service.py", backends.source()))}


def _interpreter(target: Target, modules: Iterable[Path]) -> dict[str, Path]:
    """With the system's libraries that it and the folders of `modules` are linked with."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [library / "lib-dynload", *modules]
    linked = target.run(
        ["ldd", str(PYTHON), *(str(so) for it in folders for so in it.rglob("*.so"))]
    )
    found = {Path(it) for it in re.findall(r"(/\S+) \(0x", linked)}
    system = [it for it in found if not any(it.resolve().is_relative_to(own) for own in folders)]
    cache = [it for it in [Path("/etc/ld.so.cache")] if it.exists()]
    return {str(it): it for it in (PYTHON, library, *system, *cache)}


def pack(target: Target, program: Path) -> dict[str, Path]:
    """By series. `program` is the lambda, and the files are made beside it."""
    runtime = Path(installation.program(lambdas.RUNTIME)).resolve()
    shim = {f"lib/{it.name}": it for it in runtime.parents[1].glob("lib/liboffpath_dpdk.so")}
    service = _service(target)
    contents = {
        "lambda": {f"bin/{lambdas.RUNTIME}": runtime, program.name: program, **shim},
        "python": service,
        "container": service | _interpreter(target, (it.resolve() for it in service.values())),
        "native": {load.PROGRAM: Path(installation.program(load.PROGRAM))},
    }
    return {it: _pack(target, program.with_name(f"{it}.tar"), own) for it, own in contents.items()}
