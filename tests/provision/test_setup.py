"""The scripts in ci/, with a mock in place of apt."""

import subprocess

import pytest

from harness import ROOT, offpath
from offpath import installation
from offpath.base import prerequisites
from offpath.runner import catalogue, execution
from offpath.targets import Local, Vm

#: Each of its commands fails the first time, with the message in the file `fault`.
APT = """#!/bin/sh
for word; do case $word in update | install) command=$word ;; esac; done
echo $command >>calls
[ -e $command-tried ] && exit
touch $command-tried
cat fault >&2
exit 100
"""


@pytest.mark.parametrize(
    ("fault", "status", "calls"),
    [
        ("E: Could not get lock /var/lib/apt/lists/lock", 0, "update update install install"),
        ("E: The repository is not signed", 1, "update"),
    ],
)
def test_set_up_waits_for_apt_s_locks_and_for_nothing_else(tmp_path, fault, status, calls):
    (tmp_path / "fault").write_text(fault)
    for name, script in {"apt-get": APT, "sudo": '#!/bin/sh\nexec "$@"'}.items():
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)
    script = 'has() { :; }; say() { echo "$*"; }; die() { exit 1; }; . "$0"; apt_install absent'
    command = ["bash", "-euc", script, ROOT / "ci/apt.sh"]
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, (tmp_path / "calls").read_text().split()) == (status, calls.split())
    assert fault in done.stdout + done.stderr


def test_an_unknown_area_lists_every_folder_of_tests():
    done = subprocess.run([ROOT / "ci/test", "--fast", "moon"], capture_output=True, text=True)
    assert done.returncode == 2
    areas = {file.parent.name for file in ROOT.glob("tests/*/test_*.py")}
    assert set(done.stderr.partition("use one of:")[2].split()) == areas


def test_binaries_are_those_of_the_release_build_unless_another_is_named(monkeypatch):
    def folders():
        return [installation.binaries(it).name for it in ("amd64", "arm64")]

    monkeypatch.delenv("OFFPATH_BIN_DIR", raising=False)
    monkeypatch.setenv("OFFPATH_PROFILE", "testing")
    assert folders() == ["testing", "testing"]
    monkeypatch.delenv("OFFPATH_PROFILE")
    assert folders() == ["release", "release"]


def test_every_part_of_the_table_can_be_set_up_and_no_program_has_two():
    table = prerequisites.table()
    assert set(table) <= {it.stem for it in ROOT.glob("ci/parts/*.sh")}
    programs = [it for part in table.values() for it in part.get("programs", [])]
    assert len(programs) == len(set(programs))


@pytest.mark.parametrize(
    ("name", "target", "parts"),
    [
        ("nadino/fig16", Local, {"core", "tools"}),
        ("nadino/fig15", Local, {"core", "stack"}),
        ("nadino/fig15", Vm, {"stack", "vm", "guests"}),
        ("osmosis/fig8", Local, {"core", "synthesis"}),
        ("swift/fig7", Local, {"core", "stack", "containers", "guests"}),
    ],
)
def test_a_run_sets_up_only_what_its_experiments_need(name, target, parts):
    assert set(execution.parts_for(catalogue.select([name]), target)) == parts


def test_the_words_of_a_command_do_not_decide_what_is_set_up(tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/prerequisites.toml").symlink_to(ROOT / "ci/prerequisites.toml")
    (tmp_path / "ci/setup").write_text('echo "set up: $*" >&2; exit 1')
    env = {"OFFPATH_ROOT": str(tmp_path), "OFFPATH_SET_UP": "1"}
    done = offpath("run", "nadino/fig16", "--out", "swift-vs-us", env=env, cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()[0]) == (1, "set up: core tools")
    assert not (tmp_path / "swift-vs-us").exists()
