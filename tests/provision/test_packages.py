"""The packages that an app takes along, as pip fetches them from a folder of wheels."""

import zipfile
from importlib.metadata import version

import pytest

from offpath.base import packages
from offpath.base.errors import OffpathError

OURS = version("tomli_w")


@pytest.fixture
def app(tmp_path, monkeypatch):
    """Imports a package whose installed version needs Python 3.11. An older and a newer do not."""
    for number, python in [("0.0.1", "py3"), (OURS, "py311"), ("999", "py3")]:
        with zipfile.ZipFile(tmp_path / f"tomli_w-{number}-{python}-none-any.whl", "w") as wheel:
            about = f"Metadata-Version: 2.1\nName: tomli_w\nVersion: {number}\n"
            info = f"tomli_w-{number}.dist-info"
            wheel.writestr("tomli_w.py", number)
            wheel.writestr(f"{info}/METADATA", about)
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(packages.installation, "cache", lambda: tmp_path / "cache")
    (tmp_path / "main.py").write_text("import json, tomli_w\n")
    return {"main.py": tmp_path / "main.py"}


def test_an_import_goes_along_in_the_version_that_the_user_has(app):
    assert packages.gather(app, ["3.11"])["__pypackages__/3.11/tomli_w.py"].read_text() == OURS


def test_a_version_that_a_machine_cannot_run_is_named_and_not_swapped(app):
    with pytest.raises(OffpathError, match=rf"Python 3\.10 .*tomli.w=={OURS}.*requirements\.txt"):
        packages.gather(app, ["3.11", "3.10"])


def test_a_list_of_requirements_decides(app, tmp_path):
    (listed := tmp_path / "requirements.txt").write_text("tomli-w < 1\n")
    found = packages.gather(app | {"requirements.txt": listed}, ["3.10"])
    assert found["__pypackages__/3.10/tomli_w.py"].read_text() == "0.0.1"
