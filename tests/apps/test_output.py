"""What an app prints arrives, and an output that blocks or fails stops nothing."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from harness import App, eventually, is_running
from offpath.base.errors import OffpathError

LINE = re.compile(r"^(\d{4}\S+Z) (\S+): (.*)$", re.MULTILINE)


def printed(text):
    return [(name, line) for _, name, line in LINE.findall(text)]


@contextmanager
def unheard(stage, manifest, **options):
    """An app whose log cannot say when it is up."""
    app = App(stage, manifest, **options)

    def is_ready():
        with suppress(OffpathError):
            return app.status()["ready"]

    try:
        eventually(is_ready)
        app.address = app.status()["url"].partition("://")[2]
        yield app
    finally:
        app.process.terminate()
        assert app.process.wait(20) == 0


def assert_supervised(app):
    os.kill(old := app.evaluate("quiet", "os.getpid()"), signal.SIGKILL)
    eventually(lambda: app.pids()["quiet"] not in {old, None} and app.status()["ready"])
    assert app.evaluate("quiet", "os.getpid()") != old


@pytest.mark.usefixtures("runc")
def test_each_line_has_its_time_and_function_even_if_it_is_unfinished(stage, up):
    app = up(stage.evaluators({"plain": {"replicas": 2}, "boxed": {"start": "fork"}}))
    app.evaluate("boxed", "print('one\\ntwo') or print('three', file=sys.stderr)")
    pid = app.evaluate("plain", "print('unfinished', end='', flush=True) or os.getpid()")
    name = next(name for name, it in app.pids().items() if it == pid)
    app.process.terminate()
    app.process.wait(20)
    lines = [("boxed", "one"), ("boxed", "two"), ("boxed", "three"), (name, "unfinished")]
    assert printed(app.log) == lines
    age = datetime.now(UTC) - datetime.fromisoformat(LINE.search(app.log)[1])
    assert timedelta(0) < age < timedelta(minutes=1)


def test_the_two_streams_stay_apart(stage, up, tmp_path):
    with (tmp_path / "errors").open("w") as errors:
        app = up(stage.evaluators({"f": {}}), stderr=errors)
    app.evaluate("f", "print('out') or print('err', file=sys.stderr)")
    eventually(lambda: printed((tmp_path / "errors").read_text()) == [("f", "err")])
    eventually(lambda: printed(app.log) == [("f", "out")])


def test_what_c_prints_is_not_held_back(stage, up):
    app = up(stage.evaluators({"f": {}}))
    app.evaluate("f", "__import__('ctypes').CDLL(None).printf(b'from %s\\n', b'C')")
    eventually(lambda: printed(app.log) == [("f", "from C")])


def test_a_blocked_output_stops_nothing_and_its_loss_is_counted(stage):
    manifest = stage.evaluators({"loud": {}, "quiet": {}})
    manifest["routes"][0]["deadline"] = "15s"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with ThreadPoolExecutor() as pool, unheard(stage, manifest, **options) as app:
        app.evaluate("loud", "print('\\n'.join(['x' * 9999] * 2000))")
        assert_supervised(app)
        reading = pool.submit(app.process.stdout.read)
    app.process.stdout.close()
    text = reading.result().decode()
    lost = sum(map(int, re.findall(r"(\d+) lines of output were lost: it was blocked", text)))
    assert 0 < lost == 2000 - printed(text).count(("loud", "x" * 9999))
    assert "offpath: function quiet ended (signal: 9 (SIGKILL)); restarting it" in text


def test_a_full_disk_stops_nothing(stage):
    manifest = stage.evaluators({"loud": {}, "quiet": {}})
    with (
        Path("/dev/full").open("w") as full,
        unheard(stage, manifest, stdout=full, stderr=full) as app,
    ):
        assert app.evaluate("loud", "print('x' * 200_000) or 'printed'") == "printed"
        assert_supervised(app)


def test_failed_requests_leave_their_cause_once_a_second(stage, up):
    manifest = stage.probes({"f": {}})
    manifest["routes"].append({"path": "/brief/*", "function": "f", "deadline": "50ms"})
    app = up(manifest)
    assert [app.request(it).status for it in ("/f/raw", "/brief/sleep?0.2")] == [502, 504]
    eventually(lambda: "offpath: 504 for /brief/*: the deadline passed, at function f" in app.log)
    assert "offpath: 502 for /f/*: the function's reply is not an HTTP response" in app.log

    def counted():
        assert app.request("/not-shown").status == 404
        return re.search(r"404 for a request: no route has this path \(and \d+ more", app.log)

    eventually(counted)
    assert app.log.count("404") <= 3 + app.address.count("404")
    assert "not-shown" not in app.log


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda it: it.name)
def test_no_descendant_of_a_function_outlives_its_app(stage, up, ending):
    app, other = up(stage.evaluators({"f": {}})), up(stage.evaluators({"f": {}}))
    daemon = "int(subprocess.check_output('setsid sleep 99 >&2 & echo $!', shell=True))"
    child = "subprocess.Popen(['sleep', '99']).pid"
    pids, spared = [app.evaluate("f", it) for it in (daemon, child)], other.evaluate("f", daemon)
    assert all(map(is_running, pids))
    app.process.send_signal(ending)
    eventually(lambda: not any(map(is_running, pids)))
    assert is_running(spared)
