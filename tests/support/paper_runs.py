"""Runs of the papers' experiments: the stored reference run, and live ones."""

import json
import os
import re
import shutil
from functools import cache

import pytest

from harness import ROOT, offpath
from offpath.results import datafile
from offpath.results.samples import Samples

REFERENCE = ROOT / "docs/reference-run"


def read(run, id_):
    """The result and the samples of an experiment that ended well."""
    result = json.loads((run / id_ / "result.json").read_text())
    assert result["status"] == "ok", result["reason"]
    return result, Samples(datafile.read(run / id_ / "data.csv"))


def run_quickly(folder, name, settings=""):
    """Runs an experiment or a paper. `settings` are for `--set`, between spaces."""
    options = [f"--set={it}" for it in settings.split()]
    done = offpath("run", name, "--quick", *options, "--out", folder)
    unfinished = re.findall(r"^\S+: (?:failed|skipped): (.*)", done.stderr, re.MULTILINE)
    lacks_root = os.geteuid() != 0 and unfinished and all("root" in it for it in unfinished)
    assert done.returncode == 0 or lacks_root, done.stderr
    assert done.stdout == f"{folder}/report.html\n"
    return folder


@pytest.fixture(scope="session")
def redrawn(tmp_path_factory):
    """Gives a paper's part of the reference run, judged and drawn again by today's code."""

    @cache
    def attempt(paper):
        folder = tmp_path_factory.mktemp(f"stored-{paper}")
        shutil.copytree(REFERENCE / paper, folder / paper)
        manifest = json.loads((REFERENCE / "manifest.json").read_text())
        own = {id_: it for id_, it in manifest["parameters"].items() if id_.startswith(paper)}
        (folder / "manifest.json").write_text(json.dumps(manifest | {"parameters": own}))
        return folder, offpath("report", folder)

    def redraw(paper):
        folder, done = attempt(paper)
        assert (done.returncode, done.stderr) == (0, "")
        return folder

    return redraw


@pytest.fixture(scope="session")
def measured(tmp_path_factory):
    """Gives a quick run of a whole paper."""
    return cache(
        lambda paper: run_quickly(tmp_path_factory.mktemp(paper) / "run", paper, "repeats=2")
    )


@pytest.fixture(
    scope="session",
    params=[
        "redrawn",
        pytest.param("measured", marks=[pytest.mark.full, pytest.mark.timeout(1200)]),
    ],
)
def paper_run(request):
    """Gives the folder of a run of a whole paper, which all tests share and none changes."""
    return request.getfixturevalue(request.param)
