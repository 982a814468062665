"""The commands that boot guests of their own."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cards import rust_tests
from harness import ROOT, eventually, is_running, offpath
from offpath.targets import Local

pytestmark = [pytest.mark.guests, pytest.mark.timeout(600)]

ECHO = ROOT / "examples/echo/app.toml"


def in_guest(*command, **options):
    command = [sys.executable, "-m", "offpath.targets.vm", *command]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_the_rust_tests_that_need_an_rdma_device_pass_in_a_guest():
    binaries = rust_tests("offpath-fabric", "offpath-verbs")
    script = "\n".join(f"{shlex.quote(it)} --ignored --skip=bluefield" for it in binaries)
    done = in_guest("sh", "-ec", script, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("test result: ok") == len(binaries)
    assert any(line.endswith("... ok") and "verbs" in line for line in done.stdout.splitlines())


@pytest.mark.full
def test_a_command_keeps_its_folder_arguments_and_status_in_a_guest(tmp_path):
    folder = tmp_path / "a, 'folder'"
    folder.mkdir()
    done = in_guest("sh", "-c", 'echo "$0" >file; offpathd probe; exit 7', "$a 'b'", cwd=folder)
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout)["verbs"] is None
    assert (folder / "file").read_text() == "$a 'b'\n"


@pytest.mark.full
def test_a_guest_whose_kernel_panics_is_reported():
    done = in_guest("sh", "-c", "sleep 1; echo c >/proc/sysrq-trigger", timeout=200)
    assert done.returncode == 1
    assert "has had a kernel panic" in done.stderr
    assert "sysrq triggered crash" in done.stderr


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_fig15_runs_on_the_vm_target(tmp_path):
    done = offpath("run", "nadino/fig15", "--target", "vm", "--quick", "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads((tmp_path / "nadino/fig15/result.json").read_text())
    assert (result["status"], result["fidelity"]) == ("ok", "emulated")
    assert result["claims"]
    machine = json.loads((tmp_path / "manifest.json").read_text())["machine"]
    assert "Soft-RoCE" in machine["emulation"]["rdma"]
    assert machine["emulation"]["dpus"] in (tmp_path / "report.html").read_text()


@contextmanager
def serving(tmp_path, manifest, guests):
    """`offpath up`, whose guests must be gone soon after it."""
    command = [sys.executable, "-m", "offpath", "up", manifest, "--target", "vm"]
    env = os.environ | {"OFFPATH_STATE_DIR": str(tmp_path / "state"), "TMPDIR": str(tmp_path)}

    def qemus():
        children = Path(f"/proc/{up.pid}/task/{up.pid}/children").read_text().split()
        return [pid for pid in children if b"-name\0" in command_line(pid)]

    def command_line(pid):
        try:
            return Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return b""

    command += ["--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as up:
        try:
            eventually(lambda: len(qemus()) == guests, 60)
            started = qemus()
            yield up, env
            up.wait(60)
        finally:
            up.kill()
    eventually(lambda: not any(map(is_running, started)))


APP = """
gateway.node = "worker"
functions.hello.command = ["python3", "hello.py"]
routes = [{ path = "/", function = "hello" }]
"""
HELLO = """
from offpath.function import Function, Response
Function().serve(lambda request: Response("hello"))
"""


@pytest.mark.full
def test_up_serves_an_app_from_any_folder_with_status_and_weight(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/app.toml").write_text(APP)
    (tmp_path / "app/hello.py").write_text(HELLO)
    with serving(tmp_path, tmp_path / "app/app.toml", guests=2) as (up, env):
        url = up.stdout.readline().removeprefix("offpath: serving ").strip()
        with Local(tmp_path) as client:
            assert client.fetch(f"{url}/").body == b"hello"
        assert offpath("weight", "default", 5, env=env).returncode == 0
        refused = offpath("weight", "nobody", 5, env=env)
        assert (refused.returncode, "no tenant" in refused.stderr) == (2, True)
        assert "already running" in offpath("up", ECHO, "--listen=127.0.0.1:0", env=env).stderr

        def idle_status():
            status = json.loads(offpath("status", "--json", env=env).stdout)
            return status["ready"] and [it["in_use"] for it in status["pools"]] == [0] and status

        status = eventually(idle_status, 60)
        assert (status["pid"], status["url"], status["weights"]) == (up.pid, url, {"default": 5})
        assert {it["role"]: it["guest"] for it in status["processes"]} == {
            **dict.fromkeys(["agent", "function", "gateway"], "host1"),
            "engine": "dpu1",
        }
        up.terminate()
    assert up.returncode == 0
    assert "no app is running" in offpath("status", env=env).stderr
    assert not list(tmp_path.glob("offpath-*"))


@pytest.mark.full
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_no_guest_outlives_up(tmp_path, number, status):
    with serving(tmp_path, ECHO, guests=3) as (up, _):
        up.send_signal(number)
    assert up.returncode == status


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["up", ECHO, "--listen", "0.0.0.0:8080"], {}, "only on IPv4 loopback"),
        (["up", ECHO, "--listen", "8080"], {}, "HOST:PORT"),
        (["up", ECHO, "--listen", "127.0.0.1:0"], {"OFFPATH_VM_ACCEL": "warp"}, "kvm or tcg"),
        (["run", "nadino/fig16"], {}, "cannot run on the vm target, only on local"),
    ],
)
def test_bad_usage_boots_nothing(tmp_path, arguments, env, cause):
    env = env | {"OFFPATH_STATE_DIR": str(tmp_path / "state")}
    done = offpath(*arguments, "--target", "vm", env=env, cwd=tmp_path)
    assert done.returncode == 2
    assert cause in done.stderr


def test_a_taken_port_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"--listen=127.0.0.1:{taken.getsockname()[1]}"
        done = offpath("up", ECHO, "--target=vm", listen, env={"OFFPATH_STATE_DIR": str(tmp_path)})
    assert done.returncode == 1
    assert "choose another with --listen" in done.stderr


def test_doctor_knows_the_vm_target_and_the_back_ends():
    def checks(**env):
        found = json.loads(offpath("doctor", "--json", env=env).stdout)["checks"]
        return {check["name"]: check for check in found}

    found = checks()
    assert found["vm target"]["ok"]
    assert all(found[name]["ok"] or found[name]["cure"] for name in ("RDMA", "SK_MSG", "DOCA"))
    unfetched = checks(OFFPATH_VM_KERNEL="2.6")["vm target"]
    assert (unfetched["ok"], "offpath setup vm" in unfetched["cure"]) == (False, True)
