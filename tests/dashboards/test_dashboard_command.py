"""`offpath dashboard` as a process. A stand-in plays Grafana, and reports how it was started."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT, eventually, is_running, offpath
from offpath.runner.live import delivery
from offpath.runner.live.remote_write import Point
from viewer import Dashboard, get

STAND_IN = f"""#!{sys.executable}
import configparser, http.server, json, os, sys

options = dict(argument.split("=", 1) for argument in sys.argv[2:])
settings = configparser.ConfigParser(interpolation=None)
settings.read(options["--config"])
sections = {{name: dict(section) for name, section in settings.items()}}
ours = {{key: it for key, it in os.environ.items() if key.startswith(("GF_", "OFFPATH_"))}}

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([sys.argv[1], options, sections, ours]).encode())

address = settings["server"]["http_addr"], int(settings["server"]["http_port"])
http.server.HTTPServer(address, Handler).serve_forever()
"""


@pytest.fixture
def grafana(tmp_path):
    """The program, laid out as a package does."""
    (tmp_path / "usr/share/grafana/conf").mkdir(parents=True)
    (tmp_path / "usr/share/grafana/conf/defaults.ini").touch()
    (tmp_path / "usr/share/grafana/data/plugins-bundled/prometheus").mkdir(parents=True)
    program = tmp_path / "usr/bin/grafana"
    program.parent.mkdir()
    program.write_text(STAND_IN)
    program.chmod(0o755)
    return program


def first_on_path(program):
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def refusal(folder, *arguments, status, env=None):
    done = offpath("dashboard", *arguments, env=Dashboard.environment(folder) | (env or {}))
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert "Traceback" not in done.stderr
    assert not list((folder / "tmp").iterdir())
    return done.stderr


def test_a_grafana_that_cannot_read_prometheus_is_refused(tmp_path, grafana):
    (tmp_path / "usr/share/grafana/data/plugins-bundled/prometheus").rmdir()
    said = refusal(tmp_path, status=1, env=first_on_path(grafana))
    assert "has no data source for Prometheus" in said


def test_grafana_is_provisioned_on_loopback_with_no_account(tmp_path, grafana):
    env = first_on_path(grafana) | {"GF_SERVER_HTTP_ADDR": "meant for another"}
    with Dashboard(tmp_path, env=env) as dashboard:
        verb, options, settings, env = json.loads(get(dashboard.urls["Grafana"], "/").body)
        assert (verb, options["--homepath"]) == ("server", str(tmp_path / "usr/share/grafana"))
        assert not [name for name in env if name.startswith("GF_")]
        assert settings["server"]["http_addr"] == "127.0.0.1"
        assert settings["security"]["disable_initial_admin_creation"] == "true"
        assert settings["auth.anonymous"] == {"enabled": "true", "org_role": "Viewer"}
        assert set(settings["analytics"].values()) == {"false"}
        assert Path(settings["dashboards"]["default_home_dashboard_path"]).is_file()

        provisioning = Path(settings["paths"]["provisioning"])
        source = (provisioning / "datasources/offpath.yaml").read_text()
        assert "url: ${OFFPATH_PROMETHEUS}\n" in source
        assert env["OFFPATH_PROMETHEUS"] == dashboard.prometheus.url
        assert (
            "path: ${OFFPATH_DASHBOARDS}\n"
            in (provisioning / "dashboards/offpath.yaml").read_text()
        )
        boards = [json.loads(it.read_text()) for it in Path(env["OFFPATH_DASHBOARDS"]).iterdir()]
        assert {"Overview", "Paper: nadino"} < {board["title"] for board in boards}
        assert len({board["uid"] for board in boards}) == len(boards)
        panels = [panel for board in boards for panel in board["panels"] if "targets" in panel]
        [uid] = {panel["datasource"]["uid"] for panel in panels}
        assert f"uid: {uid}\n" in source

        flags = dashboard.prometheus.ask("status/flags")
        assert flags["web.listen-address"].startswith("127.0.0.1:")
        page = {"Origin": "http://page.example"}
        answer = get(dashboard.prometheus.url, "/api/v1/labels", headers=page)
        assert "Access-Control-Allow-Origin" not in answer.headers


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_however_it_ends_it_leaves_nothing_and_can_start_again(tmp_path, grafana, number):
    with Dashboard(tmp_path, env=first_on_path(grafana)) as dashboard:
        children = dashboard.children()
        assert len(children) == 3
        assert list((tmp_path / "tmp").iterdir())
        dashboard.process.send_signal(number)
        assert dashboard.process.wait(30) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: not any(map(is_running, children)))
        assert not list((tmp_path / "tmp").iterdir())
    if number == signal.SIGKILL:
        port = dashboard.prometheus.url.rpartition(":")[2]
        with Dashboard(tmp_path, "--prometheus-port", port) as again:
            assert again.prometheus.url == dashboard.prometheus.url


def test_without_grafana_the_rest_starts_and_a_second_dashboard_is_refused(tmp_path):
    (tmp_path / "bin").mkdir()
    for program in filter(
        None, map(shutil.which, ["dirname", "prometheus", "rm", "setpriv", "sh"])
    ):
        (tmp_path / "bin" / Path(program).name).symlink_to(program)
    with Dashboard(tmp_path, env={"PATH": str(tmp_path / "bin")}) as dashboard:
        assert list(dashboard.urls) == ["Prometheus", "Report"]
        assert "sudo apt-get install grafana" in dashboard.log
        second = offpath("dashboard", *Dashboard.ANY_PORTS, env=Dashboard.environment(tmp_path))
        assert second.returncode == 1
        assert "already running" in second.stderr
        assert (tmp_path / "rendezvous/prometheus").read_text().split()[0] == str(
            dashboard.process.pid
        )


@pytest.mark.root
def test_only_the_dashboard_s_user_can_write_samples_and_they_arrive_as_they_are(tmp_path):
    labels = {"__name__": "written", "instance": "mine", "text": 'a "b" \\n\n} 1 é'}
    points = [Point(tuple(labels.items()), it, int(time.time()) * 1000 + it) for it in range(3)]
    with Dashboard(tmp_path) as dashboard:
        inbox = (tmp_path / "rendezvous/prometheus").read_text().split()[1]
        with pytest.raises(
            delivery.RefusedError, match="remote write receiver needs to be enabled"
        ):
            delivery.send(dashboard.prometheus.url, points)
        forge = ["curl", "-s", "-HOffpath-Samples: 1", "--data-binary", "forged 1\n", inbox]
        assert "may not write" in subprocess.check_output(forge, user="nobody", text=True)
        assert get(inbox.removesuffix("/samples"), "/samples", "forged 1\n").status == 403
        delivery.send(inbox, points)
        [found] = eventually(
            lambda: dashboard.prometheus.ask("query", query="written[1m]")["result"], 30
        )
        assert (found["metric"], [it[1] for it in found["values"]]) == (labels, ["0", "1", "2"])
        assert dashboard.prometheus.now("forged") == []


@pytest.mark.parametrize("option", ["--port", "--prometheus-port"])
def test_a_taken_port_is_named_with_its_option(tmp_path, grafana, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        arguments = [*Dashboard.ANY_PORTS, option, port]
        said = refusal(tmp_path, *arguments, status=1, env=first_on_path(grafana))
    assert f"127.0.0.1:{port}" in said
    assert f"with {option}," in said


def test_a_server_that_fails_is_reported_with_its_output(tmp_path, grafana):
    with Dashboard(tmp_path, env=first_on_path(grafana)) as dashboard:
        os.kill(int(dashboard.children()[1]), signal.SIGKILL)
        assert dashboard.process.wait(30) == 1
        assert "Prometheus ended" in dashboard.log

    grafana.write_text("#!/bin/sh\nsleep 150 &\necho no luck; exit 3\n")
    said = refusal(tmp_path, *Dashboard.ANY_PORTS, status=1, env=first_on_path(grafana))
    assert "Grafana ended with status 3" in said
    assert "no luck" in said


def test_bad_input_starts_nothing(tmp_path):
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/manifest.json").write_text('{"format_version": 99}')
    for arguments, cause in [
        ([tmp_path / "nowhere"], "is not a run"),
        ([tmp_path / "newer"], "version 99"),
        (["--experiment", tmp_path / "no.py"], "no experiment file"),
        (["--experiment", "nadino"], "should end in .py"),
        (["--port", 4000, "--prometheus-port", 4000], "cannot both"),
        (["--export", ROOT / "dashboards"], "not an empty folder"),
        (["--export", tmp_path / "out", tmp_path / "newer"], "cannot show runs"),
        (["--export", tmp_path / "out", "--scrape", "127.0.0.1:1"], "cannot scrape"),
        (["--scrape", "127.0.0.1"], "takes HOST:PORT"),
        (["--scrape", "127.0.0.1:65536"], "takes HOST:PORT"),
    ]:
        assert cause in refusal(tmp_path, *Dashboard.ANY_PORTS, *arguments, status=2)
