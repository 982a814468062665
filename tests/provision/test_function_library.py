"""The part of the Python package that images, `deploy` and containers give to functions."""

import shutil
import subprocess
import sys

from offpath import installation


def test_it_imports_nothing_that_stays_behind(tmp_path):
    package, modules = installation.python_path(), []
    for file in (it for name in installation.LIBRARY for it in package.glob(f"offpath/{name}")):
        own = file.relative_to(package)
        (tmp_path / own).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, tmp_path / own)
        modules.append(".".join(own.with_suffix("").parts).removesuffix(".__init__"))
    assert "offpath.verbs.shared" in modules
    command = [sys.executable, "-S", "-c", f"import {', '.join(modules)}"]
    variables = {"OFFPATH_BIN_DIR": str(installation.binaries())}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_commands_that_build_the_native_module_do_not_need_it_first():
    code = (
        "import sys, offpath.bench, offpath.cli; from offpath.runner import catalogue;"
        "catalogue.select(['all']); print('offpath.function.native' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
