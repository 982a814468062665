"""Runs are kept whole, resumed, redrawn and compared."""

import csv
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

import toys
from harness import ROOT, eventually, offpath
from offpath.results import estimates

NAMES = ["one", "two", "three"]


@pytest.fixture
def files(tmp_path):
    return [toys.write(tmp_path, name) for name in NAMES]


def contents(folder):
    return {it.relative_to(folder): it.read_bytes() for it in folder.rglob("*") if it.is_file()}


def statuses(run):
    results = {name: run / "toy" / name / "result.json" for name in NAMES}
    return {
        name: json.loads(it.read_text())["status"] for name, it in results.items() if it.exists()
    }


@contextmanager
def stalled_in_two(tmp_path, files):
    (tmp_path / "two.stall").touch()
    command = [sys.executable, "-m", "offpath", "run", *files, "--out", tmp_path / "run"]
    with subprocess.Popen(command) as process:
        try:
            data = tmp_path / "run/toy/two/data.csv"
            eventually(lambda: data.exists() and data.read_text().count("\n") == 2, 60)
            yield process
        finally:
            (tmp_path / "two.stall").unlink()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_resume_runs_only_what_an_interruption_left(tmp_path, files, number):
    run = tmp_path / "run"
    with stalled_in_two(tmp_path, files) as process:
        second = offpath("run", *files, "--out", run, "--resume")
        assert (second.returncode, "another offpath is writing" in second.stderr) == (2, True)
        process.send_signal(number)
        assert process.wait() != 0
    assert statuses(run) == {"one": "ok"}
    assert "toy/two (not finished)" in (run / "report.html").read_text()
    finished, before = contents(run / "toy/one"), contents(run)

    refused = offpath("run", *files, "--out", run)
    assert (refused.returncode, "--resume" in refused.stderr) == (2, True)
    for option in (["--quick"], ["--seed", 2], ["--set", "gain=3"], ["--target", "vm"]):
        refused = offpath("run", *files, "--out", run, "--resume", *option)
        assert (refused.returncode, f"without this {option[0]}" in refused.stderr) == (2, True)
    assert "came from a file" in offpath("run", "--out", run, "--resume").stderr
    assert contents(run) == before

    offpath("run", *files, "--out", run, "--resume", check=True)
    assert statuses(run) == dict.fromkeys(NAMES, "ok")
    assert toys.began(tmp_path) == ["one", "two", "two", "three"]
    assert contents(run / "toy/one") == finished
    assert (run / ".attempts/toy/two.1/data.csv").read_text().count("\n") == 2


def test_a_full_disk_leaves_finished_experiments_whole(tmp_path, files):
    """On a small tmpfs, in a mount namespace of its own."""
    (tmp_path / "disk").mkdir()
    script = """
        mount -t tmpfs -o size=4m tmpfs disk || exit
        offpath() { "$0" -m offpath run one.py two.py three.py --out disk/run "$@"; }
        touch two.stall
        offpath 2>message & until [ -s disk/run/toy/two/data.csv ]; do sleep 0.05; done
        cat /dev/zero >disk/filler 2>/dev/null
        rm two.stall; wait $!; echo $? >status
        cp -r disk/run full; rm disk/filler
        offpath --resume && cp -r disk/run resumed
    """
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    subprocess.run([*unshare, "sh", "-c", script, sys.executable], cwd=tmp_path, check=True)
    message = (tmp_path / "message").read_text()
    assert (tmp_path / "status").read_text() == "1\n"
    assert "No space left on device" in message
    assert "--resume" in message
    assert "Traceback" not in message
    assert statuses(tmp_path / "full") == {"one": "ok"}
    assert (tmp_path / "full/report.html").read_text().endswith("</html>")
    assert contents(tmp_path / "full/toy/one") == contents(tmp_path / "resumed/toy/one")
    assert statuses(tmp_path / "resumed") == dict.fromkeys(NAMES, "ok")
    assert toys.began(tmp_path).count("one") == 1


def test_a_failure_keeps_its_logs_and_the_latest_run_is_resumed_as_it_began(tmp_path, files):
    (tmp_path / "two.fail").touch()
    assert offpath("run", *files, "--quick", "--set", "gain=3", cwd=tmp_path).returncode == 1
    (run,) = (tmp_path / "runs").iterdir()
    assert statuses(run) == {"one": "ok", "two": "failed", "three": "ok"}
    (tmp_path / "two.fail").unlink()
    offpath("run", *files, "--resume", cwd=tmp_path, check=True)
    assert toys.began(tmp_path) == [*NAMES, "two"]
    assert "no luck" in (run / ".attempts/toy/two.1/logs/error.log").read_text()
    assert (run / "toy/two/data.csv").read_text() == (run / "toy/one/data.csv").read_text()


@pytest.mark.parametrize("listens", [False, True], ids=["dead", "hung"])
def test_a_broken_prometheus_loses_no_result(tmp_path, files, listens):
    with socket.socket() as prometheus:
        prometheus.bind(("127.0.0.1", 0))
        if listens:
            prometheus.listen()
        env = {"OFFPATH_PROMETHEUS": "http://{}:{}".format(*prometheus.getsockname())}
        offpath("run", files[0], "--out", tmp_path / "run", env=env, check=True)
    assert (tmp_path / "run/toy/one/data.csv").read_text().count("\n") == 1 + 2 * 2 * 6


def test_set_changes_the_sweep_and_claims_that_it_leaves_out_are_not_judged(tmp_path, files):
    options = ["--set", "LOADS=3, 5,7", "--set", "repeats = 3", "--out", tmp_path / "run"]
    offpath("run", files[0], *options, check=True)
    rows = list(csv.DictReader((tmp_path / "run/toy/one/data.csv").read_text().splitlines()))
    assert (len(rows), {row["load"] for row in rows}) == (18, {"3", "5", "7"})
    claims = json.loads((tmp_path / "run/toy/one/result.json").read_text())["claims"]
    assert [claim["verdict"] for claim in claims] == ["reproduced", "inconclusive"]


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (None, ["--set", "load=1"], "they have gain, loads, repeats"),
        (None, ["--set", "gain"], "takes KEY=VALUE"),
        (None, ["--set", "gain=much"], "a value like 2"),
        (None, ["--set", "loads=1,-1"], "above 0"),
        (None, ["--set", "repeats=1"], "at least 2"),
        (None, ["--resume"], "no run under"),
        ("def (", [], "one.py:1: "),
        ("\n1 / 0", [], "one.py:2: ZeroDivisionError"),
        ("", [], "must set EXPERIMENT"),
        (toys.TEMPLATE.format(name="../up", series=[""]), [], "an id is two names"),
    ],
)
def test_a_wrong_order_starts_nothing(tmp_path, files, source, options, cause):
    if source is not None:
        files[0].write_text(source)
    done = offpath("run", files[0], *options, cwd=tmp_path)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.fixture
def stored(tmp_path):
    """A run of format version 1, as it was written."""
    return shutil.copytree(ROOT / "tests/stored/version1", tmp_path / "stored")


def test_a_result_whose_experiment_has_changed_keeps_its_figure_and_verdicts(stored):
    folder = stored / "nadino/fig13"
    (folder / "figure.svg").write_text("stored")
    then = json.loads((folder / "result.json").read_text())
    done = offpath("report", stored, check=True)
    assert "nadino/fig13 keeps its stored figure and verdicts, judged by an earlier" in done.stderr
    now = json.loads((folder / "result.json").read_text())
    assert {key: now[key] for key in then} == then
    assert (folder / "figure.svg").read_text() == "stored"
    report = (stored / "report.html").read_text()
    assert "Judged by an earlier rule" in report
    assert then["claims"][0]["measured"] in report
    assert "k-ingress" in offpath("compare", stored, stored, check=True).stdout


def test_one_that_measures_the_same_is_judged_again_by_today_s_rule(stored):
    file = stored / "nadino/fig9/result.json"
    then = json.loads(file.read_text())
    assert "fig9" not in offpath("report", stored, check=True).stderr
    now = json.loads(file.read_text())
    assert now["table"]["rows"] == then["table"]["rows"]
    assert {it["verdict"] for it in now["claims"]} == {"needs-hardware"}
    assert file.with_name("figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("settings", [[], ["--set", "gain=2"]])
def test_so_does_one_whose_own_file_has_changed_its_columns(tmp_path, files, settings):
    run, result = tmp_path / "run", tmp_path / "run/toy/one/result.json"
    offpath("run", files[0], "--out", run, *settings, check=True)
    then, source = json.loads(result.read_text())["claims"], files[0].read_text()
    for text, is_earlier in [(source.replace('"speed"', '"pace"'), True), (source, False)]:
        files[0].write_text(text)
        offpath("report", run, "--experiment", files[0], check=True)
        assert json.loads(result.read_text())["claims"] == then
        assert ("Judged by an earlier rule" in (run / "report.html").read_text()) == is_earlier


def test_report_judges_again_even_after_a_spreadsheet_saved_the_samples(tmp_path, files):
    run, folder = tmp_path / "run", tmp_path / "run/toy/one"
    offpath("run", files[0], "--out", run, check=True)
    then, data = json.loads((folder / "result.json").read_text()), folder / "data.csv"
    header, _, rows = data.read_text().replace(",", ";").replace(".", ",").partition("\n")
    data.write_text(f"\ufeff{header.upper()}\n{rows};;\n\n", newline="\r\n")
    (folder / "result.json").write_text(json.dumps(then | {"claims": [], "rule": 1}))
    done = offpath("report", run, "--experiment", files[0], check=True)
    assert (done.stdout, done.stderr) == (f"{run}/report.html\n", "")
    assert json.loads((folder / "result.json").read_text())["claims"] == then["claims"]
    assert "earlier rule" not in (run / "report.html").read_text()

    data.write_text("\n".join([header, *rows.splitlines()[:-4]]))
    offpath("report", run, "--experiment", files[0], check=True)
    assert "the run took 24 samples, and its file has 20" in (run / "report.html").read_text()


def test_emptied_samples_are_an_error_and_change_nothing(stored):
    (stored / "nadino/fig9/data.csv").write_text("")
    before = contents(stored)
    for command in (["report"], ["compare", stored]):
        done = offpath(*command, stored)
        assert (done.returncode, "data.csv has no samples" in done.stderr) == (2, True)
    assert contents(stored) == before


def test_report_runs_a_user_s_file_only_when_told_to(tmp_path, files):
    figure = tmp_path / "run/toy/one/figure.svg"
    offpath("run", files[0], "--out", tmp_path / "run", check=True)
    figure.write_text("stored")
    assert "--experiment" in offpath("report", tmp_path / "run", check=True).stderr
    assert figure.read_text() == "stored"
    offpath("report", tmp_path / "run", "--experiment", files[0], check=True)
    assert "<svg" in figure.read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"format_version": 2, "parameters": None},
            "format version 2, and this Offpath reads up to",
        ),
        ({"parameters": {"../../x": {}}}, "damaged"),
        ({"machine": None}, "`machine` is missing"),
    ],
)
def test_a_run_that_cannot_be_read_is_refused_by_every_command(stored, change, cause):
    manifest = stored / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    before = contents(stored)
    for command in (["report"], ["compare", stored], ["run", "all", "--resume", "--out"]):
        done = offpath(*command, stored)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert contents(stored) == before


def test_compare_finds_what_changed_and_only_that(tmp_path):
    tricky = '="fast" [bold] <script>\''
    one, two = toys.write(tmp_path, "one", [tricky, "slow"]), toys.write(tmp_path, "two")
    a, b = tmp_path / "a", tmp_path / "b"
    offpath("run", one, two, "--out", a, check=True)
    changes = ["--set", "gain=3", "--set", "loads=1,2,9", "--seed", 2]
    offpath("run", one, "--out", b, *changes, check=True)
    found = json.loads(offpath("compare", a, b, "--json", check=True).stdout)
    assert {it["what"] for it in found["set_up"]} - {"git_revision"} == {
        "seed",
        "toy/one.gain",
        "toy/one.loads",
    }
    fast, slow = found["changes"]
    assert (fast["where"], fast["points"], fast["is_significant"]) == ({"series": tricky}, 2, True)
    assert fast["interval"][0] < 50 < fast["interval"][1] < 53
    assert (slow["where"], slow["is_significant"]) == ({"series": "slow"}, False)
    assert {(it["a"], it["b"]) for it in found["verdicts"]} == {("reproduced", "same-direction")}
    assert found["left_out"] == {"toy/two": "ok in A, not run in B"}
    assert f"load=2 {tricky}" in offpath("compare", a, b, "--points", check=True).stdout


def test_welch_s_interval_agrees_with_a_worked_example():
    # The variances are 2.5 and 14, which give 6.97 degrees of freedom; the table's t(6) is 2.447.
    found = estimates.difference([1, 2, 3, 4, 5], [2, 4, 6, 8, 10, 12])
    margin = 2.447 * (2.5 / 5 + 14 / 6) ** 0.5
    assert (found.value, found.high - found.value) == pytest.approx((4, margin), rel=1e-3)
