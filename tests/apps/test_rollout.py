"""`offpath reload` with changed code."""

import re
import signal
import subprocess
from contextlib import closing

import pytest

from harness import eventually, offpath
from offpath import apps, installation
from offpath.base.errors import OffpathError

CODE = """\
import asyncio
from offpath.function import Function, Response

async def slowly():
    yield "{0}"
    await asyncio.sleep(1)
    yield "{0}"

Function().serve(lambda it: Response(slowly() if it.http().query else "{0}"))
"""
KINDS = {
    "fixed": {"replicas": 2},
    "cold": {"scale": {"min": 1, "max": 2}},
    "fork": {"start": "fork", "scale": {"min": 1, "max": 2}},
}


@pytest.fixture(params=KINDS)
def app(request, stage, up, runc):
    code = stage.folder() / "main.py"
    code.write_text(CODE.format(0))
    function = {"command": ["python3", "main.py"], "directory": str(code.parent)}
    functions = {"f": function | KINDS[request.param], "other": {"command": ["offpath-echo"]}}
    app = up({"functions": functions, "routes": [{"path": "/", "function": "f"}]})
    app.code = code
    return app


@pytest.mark.parametrize("times", [3, pytest.param(20, marks=pytest.mark.full)])
def test_reloads_under_load_fail_no_request(app, times):
    command = [installation.which("wrk"), "-t1", "-c16", "-d100", f"http://{app.address}/"]
    other = app.pids()["other"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as load:
        try:
            for version in range(1, times + 1):
                app.code.write_text(CODE.format(version))
                apps.reload(app.state)
                assert {app.request("/").body for _ in range(4)} == {b"%d" % version}
        finally:
            load.send_signal(signal.SIGINT)
        said = load.stdout.read()
    assert int(re.search(r"(\d+) requests in", said)[1]) > times
    assert not re.search("Socket errors|Non-2xx", said), said
    assert app.pids()["other"] == other
    app.assert_idle()


def test_code_that_does_not_start_leaves_the_old_and_a_stream_outlives_its_code(app):
    assert app.request("/").body == b"0"
    app.code.write_text("def (")
    with pytest.raises(OffpathError, match="the new code of f did not start"):
        apps.reload(app.state)
    assert app.request("/").body == b"0"
    state = {"OFFPATH_STATE_DIR": str(app.state)}
    eventually(lambda: "SyntaxError" in offpath("logs", "f", env=state).stdout)

    with closing(app.connect()) as connection:
        connection.request("GET", "/?slowly")
        response = connection.getresponse()
        app.code.write_text(CODE.format(1))
        apps.reload(app.state)
        assert (app.request("/").body, response.read()) == (b"1", b"00")
