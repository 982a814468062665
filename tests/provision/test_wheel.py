"""The package, installed outside the checkout and run by a user who is not root."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness import NOBODY, ROOT
from pages import assert_runs_as_shown

pytestmark = [pytest.mark.full, pytest.mark.lambdas]


def pip(*arguments):
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    subprocess.run(command, check=True, umask=0o022)


def from_a_wheel(folder):
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    [wheel] = folder.glob("offpath-*-py3-none-linux_*.whl")
    return wheel


def from_git(_):
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(params=[from_a_wheel, from_git])
def installed(request, stage):
    """Runs its `offpath` in an empty home."""
    with tempfile.TemporaryDirectory(prefix="offpath-installed-") as name:
        folder = Path(name)
        (home := folder / "home").mkdir()
        folder.chmod(0o755)
        home.chmod(0o777)
        python = (stage.path / "python3").resolve()
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True, umask=0o022)
        constraints = f"--constraint={ROOT}/ci/constraints.txt"
        pip(
            "--python",
            folder / "bin/python",
            "install",
            constraints,
            "fastapi",
            request.param(folder),
        )
        proxies = {
            key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")
        }
        env = {"PATH": os.defpath, "HOME": str(home), **proxies}

        def run(*arguments, status=0):
            command = [folder / "bin/offpath", *arguments]
            done = subprocess.run(
                command, env=env, cwd=home, capture_output=True, text=True, **NOBODY
            )
            assert done.returncode == status, done.stderr
            return done

        yield home, run, env | {"VIRTUAL_ENV": name, "PATH": f"{folder}/bin:{os.defpath}"}


@pytest.mark.timeout(2400)
def test_it_has_its_binaries_experiments_and_dashboards(installed):
    home, offpath, activated = installed
    assert len(json.loads(offpath("list", "--json").stdout)) == 48

    report = home / offpath("run", "nadino/fig16", "--quick").stdout.strip()
    result = json.loads((report.parent / "nadino/fig16/result.json").read_text())
    assert (result["status"], result["fidelity"]) == ("ok", "software")
    assert any("×" in it["measured"] for it in result["claims"])

    assert_runs_as_shown("docs/tutorial.md", home, activated, **NOBODY)
    assert (home / "study/first/study/latency/figure.pdf").read_bytes().startswith(b"%PDF")

    offpath("dashboard", "--export", "boards")
    assert {"overview.json", "paper-swift.json"} <= {it.name for it in (home / "boards").iterdir()}
    assert "0.1" in offpath("lambda", "build", "--version").stdout
    assert "use a checkout" in offpath("setup", "vm", status=2).stderr
