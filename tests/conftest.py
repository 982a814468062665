import os
import shutil
from contextlib import ExitStack

import pytest

from harness import App, Stage
from offpath import installation
from offpath.lab import servers
from offpath.targets import Local
from paper_runs import measured, paper_run, redrawn  # noqa: F401
from rdma_guests import rdma_guests  # noqa: F401


def pytest_configure():
    os.environ.setdefault("OFFPATH_PROFILE", "testing")


# First, so that `-m` sees the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "rdma_guests" in item.fixturenames:
            item.add_marker("guests")
    # Even idle, emulated guests take CPU time from the tests after them.
    items.sort(key=lambda item: item.get_closest_marker("guests") is not None)


@pytest.fixture(scope="session")
def stage():
    with Stage() as stage:
        yield stage


@pytest.fixture(scope="session")
def runc(stage):
    """Lets the apps of `up` start containers."""
    found = installation.which("runc")
    assert found, "runc is missing; run `ci/setup containers`"
    shutil.copy(found, stage.path)


@pytest.fixture(scope="session")
def lambda_runtime(stage):
    """Lets the apps of `up` have lambdas."""
    for name in ("offpath-lambda", "offpath-lambda-build"):
        shutil.copy(installation.program(name), stage.path)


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
