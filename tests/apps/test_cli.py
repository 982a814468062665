import json
import os
import subprocess

import pytest

from harness import ROOT, offpath


def test_the_launcher_serves_an_app_from_any_folder(tmp_path):
    env = {"OFFPATH_STATE_DIR": str(tmp_path / "state")}
    command = [ROOT / "offpath", "up", ROOT / "examples/python/app.toml", "--listen", "127.0.0.1:0"]
    options = {"env": os.environ | env, "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as up:
        try:
            url = up.stdout.readline().split()[-1]
            curl = ["curl", "--silent", "--noproxy", "*", "--data", "one two", f"{url}/count"]
            assert subprocess.check_output(curl) == b"2\n"
            status = json.loads(offpath("status", "--json", env=env).stdout)
            table = offpath("status", env=env).stdout
        finally:
            up.terminate()
    assert up.returncode == 0
    assert status["pid"] == up.pid
    assert {it["role"] for it in status["processes"]} == {"agent", "engine", "gateway", "function"}
    pools = [(it["node"], it["total"], it["in_use"]) for it in status["pools"]]
    assert pools == [("near", 1024, 0), ("far", 1024, 0), ("ingress", 1024, 0)]
    assert "count.2" in table

    stopped = offpath("status", env=env)
    assert stopped.returncode == 1
    assert "no app is running" in stopped.stderr


def test_list():
    listed = json.loads(offpath("list", "--json").stdout)
    names = ["fig6", "fig9", *(f"fig{number}" for number in range(11, 18)), "table2"]
    ids = [experiment["id"] for experiment in listed if experiment["id"].startswith("nadino/")]
    assert ids == [f"nadino/{name}" for name in names]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "nadino/fig99"], "did you mean nadino/fig9"),
        (["run", "nadino/fig9", "--target", "vm"], "only on local"),
        (["run", "all", "--target", "moon"], "no target 'moon'"),
        (["bench", "nothing"], "no benchmark 'nothing'"),
        (["bench", "nightcore"], "needs `--nightcore`"),
        (["bench", "--nightcore", "nowhere"], "neither nowhere nor its bin/release has"),
        (["check", "absent.toml"], "absent.toml: cannot be read"),
        (["up", ROOT / "examples/echo/app.toml", "--listen", "8080"], "HOST:PORT"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_bad_usage_exits_with_2_and_leaves_nothing(tmp_path, arguments, cause):
    done = offpath(*arguments, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr
    assert not any(tmp_path.iterdir())


def test_a_run_never_overwrites(tmp_path):
    (tmp_path / "earlier").write_text("kept")
    done = offpath("run", "all", "--out", tmp_path)
    assert done.returncode == 2
    assert [file.name for file in tmp_path.iterdir()] == ["earlier"]


def test_bench_gives_a_result_with_its_interval():
    [engines] = json.loads(offpath("bench", "engines", "--quick", "--json", check=True).stdout)
    assert min(engines["ours"], engines["peer"]) > 0
    assert engines["result"]["low"] <= engines["result"]["value"] <= engines["result"]["high"]


@pytest.mark.full
@pytest.mark.lambdas
def test_bench_measures_every_path_beside_its_peers():
    names = ["boutique", "echo", "engines", "roundtrip", "idle", "overload"]
    results = json.loads(offpath("bench", *names, "--quick", "--json", check=True).stdout)
    assert [it["name"] for it in results] == [
        *["boutique"] * 3,
        *["echo"] * 3,
        "engines",
        *["roundtrip"] * 2,
        "idle",
        *["overload"] * 5,
    ]
    for result in results[:-6]:
        assert min(result["ours"], result["peer"]) > 0
        assert result["result"]["low"] <= result["result"]["value"] <= result["result"]["high"]
