"""What a user without Grafana sees."""

import os
import subprocess
import sys

import pytest

import toys
from harness import eventually
from offpath import installation
from viewer import Dashboard, get


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with Dashboard(tmp_path_factory.mktemp("dashboard")) as dashboard:
        yield dashboard


def test_the_report_fills_in_while_a_run_goes_on(dashboard, tmp_path):
    def page():
        return get(dashboard.urls["Report"], "/").body.decode()

    assert "next <code>offpath run</code>" in page()
    file = toys.write(tmp_path, "slow", ["<b>", "plain"])
    (tmp_path / "slow.stall").touch()
    command = [sys.executable, "-m", "offpath", "run", file, "--out", tmp_path / "run"]
    env = installation.environment() | Dashboard.environment(dashboard.folder)
    with subprocess.Popen(command, env=env) as run:
        try:
            eventually(lambda: "toy/slow so far" in page())
            assert "1 sample." in page()
            assert 'src="data:image/svg+xml' in page()
        finally:
            (tmp_path / "slow.stall").unlink()
    assert run.returncode == 0
    assert "so far" not in page()
    assert "toy/slow: &lt;b&gt;" in page()


def test_only_its_user_reads_it_and_only_by_its_own_name(dashboard):
    url = dashboard.urls["Report"]
    assert get(url, "/", headers={"Host": "elsewhere.test"}).status == 403
    assert get(url, "/../manifest.json").status == 404
    if os.geteuid() == 0:
        said = subprocess.check_output(["curl", "-s", "--noproxy", "*", url], user="nobody")
        assert b"only its own user" in said
