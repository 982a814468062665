from contextlib import ExitStack

import pytest

from harness import App, Stage


@pytest.fixture(scope="session")
def stage():
    with Stage() as stage:
        yield stage


@pytest.fixture
def up(stage):
    """Starts apps as a user who is not root, and stops them after the test."""
    with ExitStack() as apps:
        yield lambda manifest, **options: apps.enter_context(App(stage, manifest, **options))
