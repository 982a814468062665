import re
from contextlib import ExitStack
from functools import cache

import pytest

from harness import App, Stage, offpath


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
        return folder, offpath("run", paper.upper(), "--quick", "--out", folder)

    def run(paper):
        folder, done = attempt(paper)
        assert done.returncode == 0, done.stderr
        assert done.stdout == f"{folder}/report.html\n"
        assert re.search(r"\d:\d\d left", done.stderr)
        return folder

    return run


@pytest.fixture
def up(stage):
    """Starts apps as a user who is not root, and stops them after the test."""
    with ExitStack() as apps:
        yield lambda manifest, **options: apps.enter_context(App(stage, manifest, **options))
