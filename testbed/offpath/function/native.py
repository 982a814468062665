"""Loads `stack/python`, which lies with Offpath's binaries and not in this package."""

import os
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path

_FILE = "liboffpath_python.so"


def _find() -> str:
    """As Nix says, in a wheel, in a checkout, or else where libraries are."""
    package = Path(__file__).resolve().parents[1]
    given, profile = os.environ.get("OFFPATH_BIN_DIR"), os.environ.get("OFFPATH_PROFILE")
    own = [f"{package}/bundled/target/release", f"{package}/../../target/{profile or 'release'}"]
    folders = [given, f"{given}/../lib"] if given else own
    folders += [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")), "/usr/lib"]
    for folder in folders:
        if Path(file := f"{folder}/{_FILE}").exists():
            return file
    raise ImportError(f"{_FILE} is in none of {', '.join(folders)}; set OFFPATH_BIN_DIR")


PATH = _find()
_loader = ExtensionFileLoader("offpath_python", PATH)
_module = _loader.create_module(ModuleSpec(_loader.name, _loader, origin=PATH))
_loader.exec_module(_module)
globals().update({name: getattr(_module, name) for name in _module.__all__})
