"""The packages that an app takes along, as pip fetches them from a folder of wheels."""

import os
import zipfile

import pytest

from offpath.base import packages
from offpath.base.errors import OffpathError

OURS = "1.2"


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Imports a package whose installed version needs Python 3.11. An older and a newer do not."""
    for number, python in [("0.0.1", "py3"), (OURS, "py311"), ("999", "py3")]:
        with zipfile.ZipFile(tmp_path / f"greeter-{number}-{python}-none-any.whl", "w") as wheel:
            about = f"Metadata-Version: 2.1\nName: greeter\nVersion: {number}\n"
            info = f"greeter-{number}.dist-info"
            wheel.writestr("greeter.py", number)
            wheel.writestr(f"{info}/METADATA", about)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "greeter.py,,\n")
    with zipfile.ZipFile(tmp_path / f"greeter-{OURS}-py311-none-any.whl") as wheel:
        wheel.extractall(tmp_path / "installed")
    user = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    monkeypatch.setattr(packages.installation, "users_environment", lambda: user)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(packages.installation, "cache", lambda: tmp_path / "cache")
    (tmp_path / "main.py").write_text("import json, greeter\n")
    return {"main.py": tmp_path / "main.py"}


def test_an_import_goes_along_in_the_version_that_the_user_has(app):
    assert packages.gather(app, ["3.11"])["__pypackages__/3.11/greeter.py"].read_text() == OURS


def test_a_version_that_a_machine_cannot_run_is_named_and_not_swapped(app):
    with pytest.raises(OffpathError, match=rf"Python 3\.10 .*greeter=={OURS}.*requirements\.txt"):
        packages.gather(app, ["3.11", "3.10"])


def test_a_list_of_requirements_decides(app, tmp_path):
    (listed := tmp_path / "requirements.txt").write_text("greeter < 1\n")
    found = packages.gather(app | {"requirements.txt": listed}, ["3.10"])
    assert found["__pypackages__/3.10/greeter.py"].read_text() == "0.0.1"
