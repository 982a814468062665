"""What a run records of how its numbers came about, and how it shows them."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest

import toys
from harness import is_running, offpath
from offpath import reference
from offpath.lab import afresh
from offpath.lab.disturbance import Watch
from offpath.results import claims, datafile, plots, store, style
from offpath.results.samples import Samples
from offpath.runner import catalogue, execution
from offpath.targets import Local

SPIN = [sys.executable, "-c", "import time\nwhile time.process_time() < 1: pass"]


@pytest.fixture
def toy(tmp_path):
    return catalogue.select([str(toys.write(tmp_path, "one"))])[0]


def run(experiment, folder):
    report, succeeded = execution.run([experiment], Local, folder, quick=False, seed=1)
    result = json.loads((folder / experiment.id / "result.json").read_text())
    assert succeeded, result["reason"]
    return result, report.read_text()


@contextmanager
def stranger():
    """A busy process that does not descend from this one."""
    spin = "timeout 20 sh -c 'while :; do :; done' >/dev/null & echo $!"
    pid = int(subprocess.check_output(["sh", "-c", spin]))
    try:
        yield
    finally:
        os.kill(pid, 15)


def test_a_stranger_s_cpu_time_is_counted_and_our_own_is_not(tmp_path):
    with Local(tmp_path) as target:
        before = target.cpu_use()["local"]
        target.run(SPIN)
        middle = target.cpu_use()["local"]
        with stranger():
            while (after := target.cpu_use()["local"])["others"] < middle["others"] + 1:
                time.sleep(0.2)
    assert middle["own"] - before["own"] >= 0.95
    assert after["own"] - middle["own"] < 0.5


class Metered(Local):
    """On a machine of which each reading finds ten more seconds gone, and this much more used."""

    used = None
    readings = 0

    def cpu_use(self):
        type(self).readings += 1
        step = {"capacity": 10, "own": 8, "others": 0, "user_mode": 5, "steal": 0} | self.used
        return {"local": {key: it * self.readings for key, it in step.items()}}


@pytest.mark.parametrize(
    ("used", "others", "steal", "is_disturbed"),
    [
        ({}, 0, 0, False),
        ({"others": 0.4}, 0.04, 0, False),
        ({"others": 0.3, "steal": 0.3}, 0.03, 0.03, True),
        ({"user_mode": 9}, 0.1, 0, True),
    ],
)
def test_a_twentieth_of_the_machine_disturbs(tmp_path, used, others, steal, is_disturbed):
    watch = Watch()
    with type("Kind", (Metered,), {"used": used})(tmp_path) as target:
        assert list(watch.over(target, ["sample"])) == ["sample"]
    assert watch.shares() == {"local": {"others": others, "steal": steal}}
    assert watch.is_disturbed() == is_disturbed


def test_a_disturbed_result_says_so_everywhere_and_is_not_cited(tmp_path, toy):
    for name, used in {"quiet": {}, "busy": {"others": 4}}.items():
        target = type("Kind", (Metered,), {"used": used})
        report, _ = execution.run([toy], target, tmp_path / name, quick=False, seed=1)
        result = json.loads((tmp_path / name / "toy/one/result.json").read_text())
        assert result["disturbed"] is (name == "busy")
        assert ("other processes took 40.0%" in report.read_text()) is (name == "busy")
    compared = offpath("compare", tmp_path / "quiet", tmp_path / "busy", check=True).stdout
    assert re.search(r"disturbed .*\ntoy/one +no +other processes took 40.0%", compared)
    assert "2 of the 2 verdicts" in compared
    with pytest.raises(reference.UsageError, match="disturbed"):
        reference.adopt(store.Run.open(tmp_path / "busy"))


def test_each_repeat_gets_a_deployment_of_its_own(tmp_path, toy):
    started = []

    @afresh
    def measure(lab):
        assert not any(map(is_running, started))
        started.append(lab.target.start("server", ["sleep", "60"]))
        for sample in toy.measure(lab):
            yield sample | {"pid": started[-1]}

    run(toy, tmp_path / "shared")
    run(replace(toy, measure=measure), tmp_path / "fresh")
    shared, fresh = (
        datafile.read(tmp_path / it / "toy/one/data.csv") for it in ("shared", "fresh")
    )
    assert len(started) == 6
    assert all(sample["pid"] == started[sample["repeat"]] for sample in fresh)
    order = [[(it["repeat"], it["load"], it["series"]) for it in own] for own in (shared, fresh)]
    assert order[0] == order[1]


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_keeps_a_user_s_experiment_and_manifest_and_nothing_else(tmp_path, fails):
    (study := tmp_path / "study").mkdir()
    file = toys.write(study, "one")
    checking = 'def measure(lab):\n    apps.check(HERE / "app/app.toml")\n'
    source = file.read_text().replace("def measure(lab):\n", checking)
    file.write_text(f"import neighbour\nfrom offpath import apps\n{source}")
    (study / "neighbour.py").write_text("# Imported.\n")
    (study / "secrets.toml").write_text("# Never read.\n")
    (study / "app").mkdir()
    (study / "app/app.toml").write_text('[functions.f]\ncommand = ["true"]\n')
    (study / "app/app.toml").chmod(0o600)
    if fails:
        (study / "one.fail").touch()
    assert offpath("run", file, "--out", tmp_path / "run").returncode == fails
    kept = tmp_path / "run/toy/one/source"
    copies = {str(it.relative_to(kept)): it.read_bytes() for it in kept.rglob("*.*")}
    names = ["one.py", "neighbour.py", "app/app.toml"]
    assert copies == {it: (study / it).read_bytes() for it in names}
    assert (kept / "app/app.toml").stat().st_mode & 0o077 == 0


def test_checks_are_shown_apart_and_not_scored(tmp_path, toy):
    def judge(samples):
        yield from toy.judge(samples)
        yield claims.check("Ours alone", samples.ratio("speed", "fast", "slow"), holds=False)

    result, report = run(replace(toy, judge=judge, link="https://example.org/p"), tmp_path / "run")
    assert [it["text"] for it in result["checks"]] == ["Ours alone"]
    assert len(result["claims"]) == 2
    scorecard = report.partition("</table>")[0]
    assert re.findall(r'class="verdict (\S+)">(\d+)', scorecard) == [("reproduced", "2")] * 2
    assert 'href="https://example.org/p"' in scorecard
    assert "does not hold" in report


def test_a_link_that_is_no_web_address_is_left_out(tmp_path, toy):
    assert "javascript" not in run(replace(toy, link="javascript:alert(1)"), tmp_path / "run")[1]


def test_a_figure_is_also_a_pdf_and_has_the_paper_s_ratios(tmp_path, toy):
    result, report = run(toy, tmp_path / "run")
    pdf = (tmp_path / "run/toy/one/figure.pdf").read_bytes()
    assert pdf.startswith(b"%PDF")
    assert b"/Type3" not in pdf
    assert "In the paper" in (tmp_path / "run/toy/one/figure.svg").read_text()
    assert result["claims"][0]["ratio"]["paper"] == [2, 2]
    assert "Whiskers are 95% confidence intervals" in report


@pytest.mark.parametrize(
    ("repeats", "options", "said", "unsaid"),
    [
        (1, {}, "single values", "95%"),
        (3, {}, "Whiskers are 95%", "geometric"),
        (3, {"log_y": True}, "geometric means", "Stars"),
        (3, {"kind": "time"}, "Bands are 95%", "Whiskers"),
        (2, {"kind": "time"}, "Lines are means", "95%"),
        (3, {"kind": "stack"}, "Layers are means", "95%"),
        (3, {"paper": [plots.Published("a", 1, 900)]}, "Stars are the paper's", "Bands"),
    ],
)
def test_a_caption_says_what_is_drawn(repeats, options, said, unsaid):
    rows = [
        {"series": "a", "repeat": r, "x": x, "y": x + r} for r in range(repeats) for x in (1, 2)
    ]
    panel = plots.Panel("", Samples(rows), ("x", ""), ("y", ""), **options)
    figure = plots.panel_grid([[panel]], {"a": "A"})
    assert said in figure.get_label()
    assert unsaid not in figure.get_label()
    assert figure.axes[0].get_ylim()[1] >= (900 if "paper" in options else 2)


def test_no_two_series_look_alike_even_in_grey():
    looks = [style.Look(index) for index in range(30)]
    assert len({it.colour for it in looks[:11]}) == 11
    assert len({(it.line(True)["ls"], it.line(True)["marker"]) for it in looks}) == 30
    assert len({(it.colour, it.area()["hatch"]) for it in looks}) == 30


def test_the_manual_s_results_are_the_reference_run_s():
    assert reference.PAGE.read_text() == reference.page(store.Run.open(reference.RUN))


@pytest.mark.parametrize("paper", ["nadino", "heteropod", "osmosis", "swift", "lambda-nic"])
def test_the_reference_run_has_today_s_verdicts_on_every_experiment(redrawn, paper):
    stored, again = store.Run.open(reference.RUN), store.Run.open(redrawn(paper))
    assert again.ids == [it.id for it in catalogue.select([paper])]
    texts = []
    for id_ in again.ids:
        then, now = stored.result(id_), again.result(id_)
        for kind in ("claims", "checks"):
            shown = [[{**it, "ratio": None} for it in own[kind]] for own in (then, now)]
            assert shown[0] == shown[1]
        assert now["link"].startswith("https://")
        texts += [it["text"] for it in now["claims"]]
    assert len(texts) == len(set(texts))
