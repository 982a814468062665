"""Packs what a worker must fetch to run the image transformer, as SERIES.tar for each back end.

Usage: artefacts.py FOLDER RUNTIME LOAD_GENERATOR PROGRAM.wasm SERVICE.py

It prints the size of each file, and the path of the Python that it has packed, as JSON.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

#: Of Python's own folder, what a slim image leaves out too.
LEFT_OUT = ["site-packages", "test", "config-3*", "*.opt-[12].pyc"]


def pack(archive: Path, files: Mapping[str, Path]) -> int:
    """`files` gives the source of each path. Times are kept, so that bytecode stays valid."""
    stage = archive.with_suffix(".links")
    for name, source in files.items():
        link = stage / name.lstrip("/")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source)
    # A source may be read-only, and its unpacked copy is removed again.
    options = ["--dereference", "--mode=u+w", *(f"--exclude={it}" for it in LEFT_OUT)]
    subprocess.run(
        ["tar", "--create", f"--file={archive}", *options, f"--directory={stage}", "."], check=True
    )
    return archive.stat().st_size


def numpy() -> dict[str, Path]:
    spec = importlib.util.find_spec("numpy")
    if not (spec and spec.origin):
        sys.exit("the Python service needs numpy; install it")
    package = Path(spec.origin).resolve().parent
    return {f"app/{it.name}": it for it in (package, package.with_suffix(".libs")) if it.exists()}


def interpreter(python: Path, modules: Iterable[Path]) -> dict[str, Path]:
    """With the system's libraries that it and the folders of `modules` are linked with."""
    library = Path(sysconfig.get_path("stdlib"))
    folders = [library / "lib-dynload", *modules]
    linked = subprocess.check_output(
        ["ldd", python, *(so for it in folders for so in it.rglob("*.so"))], text=True
    )
    found = {Path(it) for it in re.findall(r"(/\S+) \(0x", linked)}
    system = [it for it in found if not any(it.resolve().is_relative_to(own) for own in folders)]
    cache = [it for it in [Path("/etc/ld.so.cache")] if it.exists()]
    return {str(it): it for it in (python, library, *system, *cache)}


def main(folder: str, runtime: str, native: str, program: str, script: str) -> None:
    # `sys.executable` may be a wrapper.
    python = Path("/proc/self/exe").resolve()
    ours = {it: Path(shutil.which(it) or it).resolve() for it in (runtime, native)}
    beside = ours[runtime].parents[1] / "lib/liboffpath_dpdk.so"
    shim = Path(os.environ.get("OFFPATH_DPDK_LIBRARY", beside))
    service = numpy() | {"app/service.py": Path(script)}
    contents = {
        "lambda": {f"bin/{runtime}": ours[runtime], "grey.wasm": Path(program)}
        | {f"lib/{it.name}": it for it in [shim] if it.exists()},
        "python": service,
        "container": service | interpreter(python, (it.resolve() for it in service.values())),
        "native": {native: ours[native]},
    }
    sizes = {it: pack(Path(folder, f"{it}.tar"), own) for it, own in contents.items()}
    print(
        json.dumps({"interpreter": str(python), "program": Path(program).stat().st_size, **sizes})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
