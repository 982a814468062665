import os
import re
import shutil
from contextlib import ExitStack
from functools import cache

import pytest

from harness import App, Stage, offpath
from offpath import installation
from offpath.lab import servers
from offpath.targets import Local
from rdma_guests import rdma_guests  # noqa: F401

#: Settings that make a paper's run briefer still. Its timings then mean nothing.
BRIEFER = {
    "nadino": "repeats=2",
    "swift": "repeats=2 starts=fork",
    "lambda-nic": "repeats=2 seconds=0.02",
    "heteropod": "repeats=2 seconds=0.01 warm_up=0.01 connections=20 functions=1 workers=2",
}


@pytest.fixture(scope="session")
def stage():
    with Stage() as stage:
        yield stage


@pytest.fixture(scope="session")
def quick_run(tmp_path_factory):
    """Gives the folder of a quick run of a whole paper, which all tests share and none changes."""

    @cache
    def attempt(paper):
        folder = tmp_path_factory.mktemp(paper) / "run"
        settings = [f"--set={it}" for it in BRIEFER.get(paper, "").split()]
        return folder, offpath("run", paper.upper(), "--quick", *settings, "--out", folder)

    def run(paper):
        folder, done = attempt(paper)
        unfinished = re.findall(r"^\S+: (?:failed|skipped): (.*)", done.stderr, re.MULTILINE)
        lacks_root = os.geteuid() != 0 and unfinished and all("root" in it for it in unfinished)
        assert done.returncode == 0 or lacks_root, done.stderr
        assert done.stdout == f"{folder}/report.html\n"
        assert re.search(r"\d:\d\d left", done.stderr)
        return folder

    return run


@pytest.fixture(scope="session")
def runc(stage):
    """Lets the apps of `up` start containers."""
    found = installation.which("runc")
    assert found, "runc is missing; run `ci/setup containers`"
    shutil.copy(found, stage.path)


@pytest.fixture
def up(stage):
    """Starts apps as a user who is not root, and stops them after the test."""
    with ExitStack() as apps:
        yield lambda manifest, **options: apps.enter_context(App(stage, manifest, **options))


@pytest.fixture(scope="session")
def memcached(tmp_path_factory):
    """The `HOST:PORT` of a real one, for both TCP and UDP. All tests share its keys."""
    with Local(tmp_path_factory.mktemp("memcached")) as target:
        yield servers.memcached(target)
