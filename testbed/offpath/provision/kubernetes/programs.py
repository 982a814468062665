"""Programs of either architecture, with the shared libraries that they need."""

import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from offpath import installation
from offpath.base.errors import UsageError
from offpath.installation import Architecture

#: Debian's folder of libraries, and what `readelf` calls the machine.
KINDS = {"amd64": ("x86_64-linux-gnu", "X86-64"), "arm64": ("aarch64-linux-gnu", "AArch64")}
RDMA_DRIVERS = ["mlx5", "rxe"]
CURES = {"amd64": "offpath setup kubernetes", "arm64": "offpath setup guests dpu dpu-k8s"}


def _roots(architecture: Architecture) -> list[Path]:
    built = installation.root() / "target"
    if architecture == "arm64":
        return [built / "vm/arm64/root"]
    return [built / "tools/root", Path("/")]


def _follow(path: Path, root: Path) -> Path:
    """An absolute link in an unpacked system leads into that system."""
    while path.is_symlink():
        target = path.readlink()
        path = root / target.relative_to("/") if target.is_absolute() else path.parent / target
    return path


def _find(name: str, folders: Sequence[str], architecture: Architecture) -> Path:
    for root in _roots(architecture):
        for folder in folders:
            if (path := _follow(root / folder / name, root)).is_file():
                return path
    raise UsageError(f"there is no {name} for {architecture}; run `{CURES[architecture]}`")


def locate(program: str, architecture: Architecture) -> Path:
    """A path, one of ours, or one of the system's."""
    if "/" in program:
        if not Path(program).is_file():
            raise UsageError(f"{program} is not a file")
        return Path(program).resolve()
    # Nix wraps one to give it a PATH, which an image has no need of.
    for name in (f".{program}-wrapped", program):
        if (own := installation.binaries(architecture) / name).is_file():
            return own.resolve()
    if installation.store() and architecture == "amd64" and (found := installation.which(program)):
        return Path(found).resolve()
    return _find(program, ["usr/bin", "usr/sbin", "bin", "sbin"], architecture)


def _store_folders(headers: str, loaders: Sequence[str]) -> list[Path]:
    """Where a program from Nix finds its libraries: by its own list, and beside its loader."""
    listed = ":".join(re.findall(r"\(R(?:UN)?PATH\).*\[(.*)]", headers)).split(":")
    folders, store = (
        [*map(Path, listed), *(Path(it).parent for it in loaders)],
        installation.store(),
    )
    return [it for it in folders if store and it.is_relative_to(store)]


def libraries(files: Iterable[Path], architecture: Architecture) -> dict[str, Path]:
    """All that `files` are linked with, by the path at which an image's loader looks for it."""
    triple, machine = KINDS[architecture]
    found: dict[str, Path] = {}
    pending = list(files)
    in_store: list[Path] = []
    while pending:
        command = ["readelf", "--file-header", "--program-headers", "--dynamic", "--wide"]
        file, plain = pending.pop(), {**os.environ, "LC_ALL": "C"}
        said = subprocess.run([*command, file], capture_output=True, env=plain, check=False)
        text = said.stdout.decode(errors="replace")
        if not re.search(rf"Machine:.*{machine}", text):
            raise UsageError(f"{file} is not compiled for {architecture}; choose with --arch")
        loaders = re.findall(r"program interpreter: (.*)]", text)
        in_store += _store_folders(text, loaders)
        for name in [*loaders, *re.findall(r"\(NEEDED\).*\[(.*)]", text)]:
            places = (it / Path(name).name for it in in_store)
            stored = next(filter(Path.is_file, places), None)
            path = str(stored or Path("/usr/lib", triple, name))
            if path not in found:
                folders = [f"usr/lib/{triple}", f"lib/{triple}"]
                source = stored or _find(Path(name).name, folders, architecture)
                found[path] = source.resolve()
                pending.append(found[path])
    return found


def rdma(architecture: Architecture) -> dict[str, Path]:
    """What the daemons load for verbs, with the drivers of ConnectX NICs and of Soft-RoCE."""
    if installation.store():
        return {}
    folder = f"usr/lib/{KINDS[architecture][0]}"
    wanted = [f"{folder}/lib{it}.so.1" for it in ("ibverbs", "rdmacm")]
    wanted += [f"{folder}/libibverbs/lib{it}-rdmav*.so" for it in RDMA_DRIVERS]
    wanted += [f"etc/libibverbs.d/{it}.driver" for it in RDMA_DRIVERS]
    files = {}
    for pattern in map(Path, wanted):
        names = (it.name for root in _roots(architecture) for it in root.glob(str(pattern)))
        name = next(names, pattern.name)
        files[f"/{pattern.with_name(name)}"] = _find(
            name, [str(pattern.parent)], architecture
        ).resolve()
    return files | libraries((it for name, it in files.items() if ".so" in name), architecture)


def with_libraries(programs: Iterable[str], architecture: Architecture) -> dict[str, Path]:
    """The files of an image that has `programs` in /usr/bin."""
    files = {f"/usr/bin/{Path(it).name}": locate(it, architecture) for it in programs}
    return files | libraries(files.values(), architecture)
