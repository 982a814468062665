"""The Python packages that an app takes along to other machines.

They go beside its manifest as `__pypackages__/3.N`, which the supervisor shows to its functions.
"""

import ast
import hashlib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from offpath import installation
from offpath.base.errors import OffpathError
from offpath.base.text import decode

FOLDER, LISTED = "__pypackages__", "requirements.txt"
#: Down from the C library of Ubuntu 22.04.
PLATFORMS = [*(f"manylinux_2_{it}_x86_64" for it in range(35, 16, -1)), "manylinux2014_x86_64"]
_HOOK = """\
import os, site, sys

before = set(sys.path)
site.addsitedir(os.path.join(os.path.dirname(__file__), "%d.%d" % sys.version_info[:2]))
sys.path.sort(key=before.__contains__)
"""
_INSTALLED = """\
import importlib.metadata as it, json
versions = {own.metadata["Name"]: own.version for own in it.distributions()}
print(json.dumps([it.packages_distributions(), versions]))"""


def _imports(source: Path) -> set[str]:
    """None for an experiment, which runs here."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError, OSError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                names += [it.name for it in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.append(node.module)
    is_experiment = any(it.startswith("offpath.lab") for it in names)
    return set() if is_experiment else {it.partition(".")[0] for it in names}


def _wanted(files: Mapping[str, Path]) -> tuple[str, str]:
    """pip's requirements and constraints: the app's list, or what it imports as the user has it."""
    if LISTED in files:
        return decode(files[LISTED].read_bytes()), ""
    sources = [it for name, it in files.items() if name.endswith(".py")]
    own = {part.removesuffix(".py") for name in files for part in Path(name).parts}
    imported = set().union(*map(_imports, sources)) - own - sys.stdlib_module_names - {"offpath"}
    if not imported:
        return "", ""
    said = subprocess.check_output(
        ["python3", "-c", _INSTALLED], env=installation.users_environment()
    )
    owners, versions = json.loads(said)
    names = sorted({name for module in imported for name in owners.get(module, [])})
    return "\n".join(names), "\n".join(
        f"{name}=={it}" for name, it in sorted(versions.items()) if name
    )


def _lacking(folder: Path, python: str) -> Iterator[str]:
    """pip judges `python_version` in a package's needs by its own Python."""
    found = list(distributions(path=[str(folder)]))
    present = {canonicalize_name(it.metadata["Name"]) for it in found}
    there = {"python_version": python, "python_full_version": f"{python}.0", "extra": ""}
    for need in (Requirement(text) for it in found for text in it.requires or []):
        if (
            canonicalize_name(need.name) not in present
            and need.marker
            and need.marker.evaluate(there)
        ):
            yield f"{need.name}{need.specifier}"


def _cause(pip: subprocess.CompletedProcess[str]) -> str:
    """pip calls it a conflict when the user's own version has no wheel for that Python."""
    if yours := re.findall(r"The user requested \(constraint\) (\S+)", pip.stdout):
        return f"it cannot have your {', '.join(yours)}"
    return pip.stderr.strip().splitlines()[-1]


def _install(requirements: str, constraints: str, python: str, into: Path) -> None:
    with tempfile.TemporaryDirectory(dir=into.parent) as work:
        target, command = Path(work, "all"), [sys.executable, "-m", "pip", "install"]
        command += ["--no-compile", "--only-binary=:all:", f"--python-version={python}"]
        command += [
            *(f"--platform={it}" for it in PLATFORMS),
            f"--target={target}",
            "-rneeds",
            "-climits",
        ]
        Path(work, "limits").write_text(constraints)
        while requirements:
            Path(work, "needs").write_text(requirements)
            if (
                done := subprocess.run(command, cwd=work, capture_output=True, text=True)
            ).returncode:
                cause = _cause(done)
                cure = f"list versions that have wheels for it in {LISTED}, beside the manifest"
                raise OffpathError(
                    f"cannot get the app's packages for Python {python} ({cause}); {cure}"
                )
            requirements = "\n".join(_lacking(target, python))
        target.mkdir(exist_ok=True)
        with suppress(OSError):
            target.rename(into)


def gather(files: Mapping[str, Path], pythons: Collection[str]) -> dict[str, Path]:
    """What to add to an app's `files`, for x86-64 machines with these versions of Python."""
    requirements, constraints = _wanted(files) if pythons else ("", "")
    if not requirements.strip():
        return {}
    home = (
        installation.cache()
        / "packages"
        / hashlib.sha256(f"{requirements}\0{constraints}".encode()).hexdigest()[:16]
    )
    home.mkdir(parents=True, exist_ok=True)
    (home / "sitecustomize.py").write_text(_HOOK)
    for python in (it for it in pythons if not (home / it).is_dir()):
        print(f"offpath: fetching the app's packages for Python {python}", file=sys.stderr)
        _install(requirements, constraints, python, home / python)
    found = [
        home / "sitecustomize.py",
        *(it for python in sorted(pythons) for it in sorted((home / python).rglob("*"))),
    ]
    return {f"{FOLDER}/{it.relative_to(home)}": it for it in found if it.is_file()}
