"""Makes a wheel carry the stack's binaries, and the files of a checkout that commands read.

pyproject.toml has all else. An editable install and the Nix package do without this file.
"""

import json
import shutil
import subprocess
import tomllib
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.errors import ExecError

ROOT = Path(__file__).resolve().parent
PARTS = tomllib.loads((ROOT / "ci/prerequisites.toml").read_text())
BUILDS = [
    f"--profile {'large' if part.get('large') else 'release'} {part['cargo']}"
    for part in PARTS.values()
    if "cargo" in part
]
FILES = ["Cargo.lock", "flake.lock", "ci/apt.sh", "ci/prerequisites.toml", "ci/setup"]
FOLDERS = ["ci/parts", "dashboards", "examples", "hosts/ansible", "kubernetes"]
FOLDERS += ["stack/drivers/dpdk/shim", "stack/ffi/include", "stack/base/sched/rtl"]


def compile_stack() -> list[Path]:
    """The programs and shared libraries, wherever cargo has put them."""
    cargo = shutil.which("cargo") or shutil.which(Path.home() / ".cargo/bin/cargo")
    if not cargo:
        raise ExecError("building Offpath takes Rust; install it with rustup (https://rustup.rs)")
    products: list[Path] = []
    for options in BUILDS:
        command = [str(cargo), "build", "--locked", "--message-format=json-render-diagnostics"]
        lines = subprocess.check_output([*command, *options.split()], cwd=ROOT).splitlines()
        for made in map(json.loads, lines):
            if "filenames" in made and {"bin", "cdylib"} & {*made["target"]["kind"]}:
                products += [it for it in map(Path, made["filenames"]) if it.suffix in ("", ".so")]
    return products


class Bundle(build_py):
    """`offpath/bundled` has a checkout's layout."""

    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        bundle = Path(self.build_lib, "offpath/bundled")
        shutil.rmtree(bundle, ignore_errors=True)
        built_here = shutil.ignore_patterns("__pycache__", "wordcount", "*.so")
        for folder in FOLDERS:
            shutil.copytree(ROOT / folder, bundle / folder, ignore=built_here)
        for file in FILES:
            shutil.copy(ROOT / file, bundle / file)
        (binaries := bundle / "target/release").mkdir(parents=True)
        for product in compile_stack():
            shutil.copy(product, binaries)


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class ForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(cmdclass={"build_py": Bundle, "bdist_wheel": ForAnyPython}, distclass=WithBinaries)
