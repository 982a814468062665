"""A user's own study, and the experiments that are written as one."""

import json
import subprocess
import sys

import pytest

from harness import offpath
from offpath.results import datafile, defaults
from offpath.results.columns import Columns
from offpath.results.samples import Samples
from offpath.runner import catalogue

SHORT = ["--quick", "--set", "rates=300", "--set", "seconds=0.05"]


@pytest.fixture
def study(tmp_path):
    assert offpath("init", tmp_path / "my study").returncode == 0
    return tmp_path / "my study"


def test_init_overwrites_nothing(study):
    (study / "app.toml").write_text("mine")
    assert offpath("init", study).returncode == 2
    assert (study / "app.toml").read_text() == "mine"


def test_a_key_s_values_become_series_and_functions_get_the_active_environment(study, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "own"], check=True)
    next(tmp_path.glob("own/lib/*/site-packages")).joinpath("only_here.py").touch()
    code = (study / "hello.py").read_text()
    (study / "hello.py").write_text(f"import only_here\n{code}")
    settings = [*SHORT, "--set", "functions.hello.replicas=1,2", "--out", tmp_path / "run"]
    done = offpath(
        "run", study / "experiment.py", *settings, env={"VIRTUAL_ENV": f"{tmp_path}/own"}
    )
    assert done.returncode == 0, done.stderr
    samples = datafile.read(tmp_path / "run/study/latency/data.csv")
    turns = sorted((it["repeat"], it["functions.hello.replicas"]) for it in samples)
    assert turns == [(0, 1), (0, 2), (1, 1), (1, 2)]
    page = (tmp_path / "run/report.html").read_text()
    assert "Not scored" in page
    assert "Claims by verdict" not in page


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("network.schedular=fcfs", "schedular"), ("functions.helo.replicas=2", "are hello")],
)
def test_a_wrong_key_is_named(study, tmp_path, setting, cause):
    done = offpath("run", study / "experiment.py", *SHORT, "--set", setting, cwd=tmp_path)
    assert done.returncode != 0
    assert cause in done.stderr


def test_a_mistyped_experiment_gets_a_suggestion_and_help_shows_no_types():
    assert "did you mean nadino/fig16?" in offpath("run", "nadino/figg16").stderr
    assert "list[" not in offpath("run", "--help").stdout


@pytest.mark.full
@pytest.mark.lambdas
@pytest.mark.parametrize("id_", [it.id for it in catalogue.select([catalogue.OURS])])
def test_ours_run_and_claim_nothing(tmp_path, id_):
    done = offpath("run", id_, "--quick", "--out", tmp_path / "run")
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "run" / id_ / "result.json").read_text())
    assert result["claims"] == []
    assert len(result["table"]["rows"]) > 1


def test_a_remark_is_in_the_table_and_not_on_an_axis():
    rows = [
        {"series": series, "clients": clients, "repeat": 0, "rps": 9, "note": f"{series}{clients}"}
        for series in "ab"
        for clients in (1, 2)
    ]
    view = defaults.View(Samples(rows), Columns.of(rows[0], ["clients"]), {})
    assert [it.get_text() for it in view.plot().legends[0].get_texts()] == ["a", "b"]
    assert "b2" in view.table()["rows"][-1]
