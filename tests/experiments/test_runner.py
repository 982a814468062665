import csv
import json
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness import eventually, is_running
from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.lab import Experiment, Lab, wrk
from offpath.results import claims, plots
from offpath.runner import execution
from offpath.targets import Local


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process(tmp_path, number):
    def descendants(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [
            found
            for child in children
            if is_running(child)
            for found in [child, *descendants(child)]
        ]

    command = [sys.executable, "-m", "offpath", "run", "nadino/fig16", "--quick", "--out", tmp_path]
    with subprocess.Popen(
        command, env={**installation.environment(), "TMPDIR": tmp_path.parent}
    ) as run:
        try:
            eventually((tmp_path / "nadino/fig16/logs/repeat-0/http-ingress.log").exists)
            run.send_signal(signal.SIGSTOP)
            started = descendants(run.pid)
        finally:
            run.send_signal(number)
            run.send_signal(signal.SIGCONT)
    assert run.returncode != 0
    assert len(started) > 50
    eventually(lambda: not any(map(is_running, started)))


TRICKY = '=1+1 <script>"x"</script>'


def measure(lab):
    for point in lab.sweep(load=[1, 2], series=[TRICKY, "007"]):
        yield point | {
            "kind": "only",
            "y": 1.0 + point["repeat"] / 100 + (point["series"] == TRICKY),
        }


TOY = Experiment(
    id="toy/one",
    title=TRICKY,
    source="",
    method="",
    parameters={"repeats": 3},
    quick={},
    measure=measure,
    judge=lambda samples: [claims.ratio(TRICKY, 2, samples.ratio("y", TRICKY, "007"))],
    plot=lambda samples: plots.line_grid(
        samples,
        x=("load", ""),
        rows={"y": ""},
        columns=("kind", {"only": ""}),
        series={TRICKY: TRICKY},
    ),
)


def test_one_experiment_s_trouble_does_not_stop_the_next(tmp_path):
    def crash(lab):
        lab.target.start("server", ["sh", "-c", "echo no luck"], lab.target.reserve_address())

    experiments = [
        replace(TOY, id="toy/crash", measure=crash),
        replace(TOY, id="toy/needy", needs=["no-such-program"]),
        TOY,
    ]
    report, succeeded = execution.run(experiments, Local, tmp_path, quick=False, seed=1)
    results = [json.loads((tmp_path / it.id / "result.json").read_text()) for it in experiments]
    assert not succeeded
    assert [result["status"] for result in results] == ["failed", "skipped", "ok"]
    assert "no luck" in results[0]["reason"]
    assert "no-such-program" in report.read_text()
    assert results[2]["claims"][0]["verdict"] == "reproduced"


def test_names_stay_text_in_the_report_and_the_csv(tmp_path):
    report, _ = execution.run([TOY], Local, tmp_path, quick=False, seed=1)
    assert "<script>" not in report.read_text()
    rows = csv.DictReader((tmp_path / "toy/one/data.csv").read_text().splitlines())
    assert {row["series"] for row in rows} == {f"'{TRICKY}", "'007"}


def test_a_sweep_interleaves_the_series_in_an_order_fixed_by_the_seed():
    def points(seed):
        lab = Lab(None, {"repeats": 5}, seed, lambda *_: None)
        return [tuple(point.values()) for point in lab.sweep(load=[1, 2, 3], series="abc")]

    assert points(1) == points(1) != points(2)
    assert len(set(points(1))) == 45
    assert [repeat for *_, repeat in points(1)] == sorted(list(range(5)) * 9)
    for start in range(0, 45, 3):
        assert len({load for load, *_ in points(1)[start : start + 3]}) == 1


def test_failed_requests_are_never_throughput(tmp_path):
    with Local(tmp_path) as target:
        echo = target.deploy("echo", apps.check(installation.example("echo")))
        with pytest.raises(OffpathError, match=r"no request .* succeeded"):
            wrk.load(target, echo, "/nowhere", 4, 0.2)
