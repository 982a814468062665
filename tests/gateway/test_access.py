"""TLS, bearer tokens and rate limits, as clients meet them. test_gateway.py also runs under TLS."""

import json
import os
import re
import ssl
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness import SERVER_NAME, App, eventually, offpath
from metrics import Page
from offpath import apps, installation

TOKEN, OTHER = "Abc-123_xyz.~+/0123456789==", "0123456789abcdef" * 4
HOURLY = {"requests": 3, "per": "1h"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def manifest(stage):
    tokens = str(stage.private(f"\ufeff# Two clients\r\n\r\n{TOKEN}\r\n  {OTHER}  # the other"))
    functions = {"f": {"env": {"PATH": str(stage.path)}}}
    manifest = stage.probes(functions, gateway={"tls": stage.tls(), "client_timeout": "1s"})
    manifest["functions"]["echo"] = {"command": ["offpath-echo"]}
    manifest["routes"] += [
        {"path": "/echo", "function": "echo"},
        {"path": "/private/*", "function": "f", "tokens": tokens},
        {"path": "/hourly", "function": "echo", "tokens": tokens, "rate_limit": HOURLY},
        {"path": "/brisk", "function": "echo", "rate_limit": {"requests": 50, "burst": 5}},
    ]
    return manifest


@pytest.fixture(scope="module")
def app(stage, manifest):
    with App(stage, manifest) as app:
        yield app


def count(app, metric, **labels):
    return Page(app.status()["metrics"]).sum(metric, **labels)


@pytest.mark.parametrize("version", [["--tlsv1.3"], ["--tls-max", "1.2"]], ids=["1.3", "1.2"])
def test_curl_works_over_tls(app, manifest, version):
    command = ["curl", "--silent", "--show-error", "--noproxy", "*", *version]
    command += ["--cacert", manifest["gateway"]["tls"]["certificate"]]
    command += ["--connect-to", f"::{app.address}", "--oauth2-bearer", TOKEN]
    command += ["--data-binary", "@-", f"https://{SERVER_NAME}/private/echo"]
    body = os.urandom(30_000)
    assert subprocess.run(command, input=body, stdout=subprocess.PIPE, check=True).stdout == body


def test_wrk_works_over_tls(app):
    url, before = app.status()["url"], count(app, "http_requests_total", route="/echo") or 0
    assert url.startswith("https://")
    command = [installation.which("wrk"), "-t1", "-c16", "-d1", f"{url}/echo?hello"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Socket errors" not in output
    assert "Non-2xx" not in output
    served = count(app, "http_requests_total", route="/echo", code="200") - before
    assert served >= int(re.search(r"(\d+) requests in", output)[1]) > 16


def test_http_client_keeps_a_tls_connection(app):
    with closing(app.connect()) as connection:
        connection.connect()
        first = connection.sock
        for body in (b"one", os.urandom(30_000)):
            connection.request("POST", "/echo", body)
            assert connection.getresponse().read() == body
        assert (connection.sock, first.version()) == (first, "TLSv1.3")


def test_tls_ends_with_its_own_alert(app):
    options = {"server_hostname": SERVER_NAME, "suppress_ragged_eofs": False}
    strict = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    strict.check_hostname, strict.verify_mode = False, ssl.CERT_NONE
    strict.options &= ~ssl.OP_IGNORE_UNEXPECTED_EOF
    with strict.wrap_socket(app.plain_socket(), **options) as wire:
        wire.sendall(b"GET /echo?last HTTP/1.0\r\n\r\n")
        assert b"".join(iter(wire.recv, b"")).endswith(b"\r\n\r\nlast")


def test_what_is_not_tls_is_turned_away_and_counted(app):
    def answer_to(text):
        with app.plain_socket() as wire, wire.makefile("rb") as stream:
            wire.sendall(text)
            return stream.read()

    before, alert = count(app, "tls_failures_total"), b"\x15\x03"
    assert re.match(rb"(?s)HTTP/1.1 400 .*use https://", answer_to(b"GET / HTTP/1.0\r\n\r\n"))
    assert answer_to(b"\x16\x03\x01\x00\x04\x01\x00\x00\x00").startswith(alert)
    assert count(app, "tls_failures_total") == before + 2


def test_a_handshake_that_drips_times_out(app):
    with app.plain_socket() as wire, pytest.raises(ConnectionError):  # noqa: PT012
        wire.sendall(b"\x16\x03\x01\x10\x00")
        for _ in range(200):
            time.sleep(0.05)
            wire.sendall(b"\x01")


@pytest.mark.parametrize("value", [f"Bearer {TOKEN}", f"bEARER   {OTHER}"])
def test_a_token_lets_a_request_in_and_goes_no_further(app, value):
    headers = {"X-Before": "1", "authorization": value, "X-After": "2"}
    seen = [app.request(f"/private/header?{name}", None, headers).body for name in headers]
    assert list(map(json.loads, seen)) == [["1"], None, ["2"]]


@pytest.fixture(scope="module")
def partly_guarded(stage):
    tokens, open_ = str(stage.private(TOKEN)), {"function": "echo"}
    routes = [{"path": it, **open_} for it in ("/*", "/admin/public/*", "/key")]
    routes += [{"path": it, "tokens": tokens, **open_} for it in ("/admin/*", "/key/", "/secret")]
    routes += [{"path": "/notes", "methods": ["GET", "POST"], "tokens": tokens, **open_}]
    routes += [{"path": "/rare", "rate_limit": {"requests": 1, "per": "1h"}, **open_}]
    manifest = {"functions": {"echo": {"command": ["offpath-echo"]}}, "routes": routes}
    with App(stage, manifest) as app:
        yield app


@pytest.mark.parametrize(
    ("method", "paths", "statuses"),
    [
        ("GET", "/admin/x /%61dmin/x //admin/x /ADMIN/x /./admin/x /admin%2fx /admin", (401, 200)),
        ("GET", "/secret/ /secret;x /secret#x /%2573ecret /key/ /admin/%70ublic/x", (401, 200)),
        ("GET", "/x/../admin/x /admin/public/%2e%2e/x", (400, 400)),
        ("GET", "/ /administer /secrets /key /admin/public/A%20b /x?/../admin", (200, 200)),
        ("post", "/notes /Notes", (401, 200)),
        ("PUT", "/notes /Notes", (200, 200)),
    ],
)
def test_tokens_hold_for_every_spelling(partly_guarded, method, paths, statuses):
    for path in paths.split():
        asked = (partly_guarded.request(path, None, it, method) for it in ({}, bearer(TOKEN)))
        assert tuple(it.status for it in asked) == statuses, path


def test_a_rate_limit_holds_for_every_spelling(partly_guarded):
    asked = [partly_guarded.request(it).status for it in ("/rare", "//rare", "/R%41RE/", "/rarer")]
    assert asked == [200, 429, 429, 200]


def test_an_open_route_passes_authorization_on(app):
    response = app.request("/f/header?authorization", None, bearer("its-own"))
    assert json.loads(response.body) == ["Bearer its-own"]


@pytest.mark.parametrize(
    ("values", "status", "error", "reason"),
    [
        ([], 401, None, "no_token"),
        (["Basic dXNlcjpwYXNz"], 401, None, "no_token"),
        ([f"Bearer {TOKEN.lower()}"], 401, "invalid_token", "wrong_token"),
        ([f"Bearer {OTHER[:-1]}"], 401, "invalid_token", "wrong_token"),
        (["Bearer"], 400, "invalid_request", "malformed_token"),
        ([f"Bearer {TOKEN} more"], 400, "invalid_request", "malformed_token"),
        ([f"Bearer {TOKEN}"] * 2, 400, "invalid_request", "malformed_token"),
    ],
)
def test_a_denial_follows_rfc_6750(app, values, status, error, reason):
    labels = {"route": "/private/*", "reason": reason}
    before = count(app, "http_refusals_total", **labels)
    with closing(app.connect()) as connection:
        connection.putrequest("GET", "/private/exit?9")
        for value in values:
            connection.putheader("Authorization", value)
        connection.endheaders()
        response = connection.getresponse()
    challenge = 'Bearer realm="offpath"' + (f', error="{error}"' if error else "")
    assert (response.status, response.headers["WWW-Authenticate"]) == (status, challenge)
    assert not response.will_close
    assert count(app, "http_refusals_total", **labels) == before + 1


def test_a_stranger_s_body_is_not_asked_for(app):
    headers = {"Expect": "100-continue", "Content-Length": "1000"}
    assert app.request("/private/echo", None, headers, "POST").status == 401


def test_a_limit_counts_only_those_who_are_let_in_and_outlasts_a_reload(app):
    assert [app.request("/hourly").status for _ in range(5)] == [401] * 5
    statuses = [app.request("/hourly", None, bearer(it)).status for it in [TOKEN, OTHER] * 2]
    assert statuses == [200, 200, 200, 429]
    apps.reload(app.state)
    refused = app.request("/hourly", None, bearer(TOKEN))
    assert refused.status == 429
    assert 1100 < int(refused.headers["Retry-After"]) <= 1200
    assert count(app, "http_refusals_total", route="/hourly", reason="rate_limit") == 2
    assert app.request("/echo").status == 200


def test_a_limit_refills_at_its_rate(app):
    began, statuses = time.monotonic(), []
    with closing(app.connect()) as connection:
        while statuses.count(200) < 25:
            connection.request("GET", "/brisk")
            response = connection.getresponse()
            response.read()
            statuses.append(response.status)
            assert response.headers["Retry-After"] == {200: None, 429: "1"}[response.status]
    assert statuses[:5] == [200] * 5
    assert time.monotonic() - began >= (25 - 5) / 50


def test_secrets_show_nowhere_and_functions_cannot_read_them(app, manifest):
    tls, tokens = manifest["gateway"]["tls"], manifest["routes"][2]["tokens"]
    app.request("/private/echo", None, bearer(TOKEN))
    app.request("/private/echo", None, bearer(OTHER + "0"))
    checked = offpath("check", app.folder / "app.toml").stdout
    assert tokens in checked
    environment = app.request("/f/environment").body.decode()
    shown = [checked, app.log, str(app.status()), Page(app.status()["metrics"]).text, environment]
    for secret in (TOKEN, OTHER, Path(tls["key"]).read_text().splitlines()[1]):
        assert not any(secret in text for text in shown)

    def is_barred(file):
        return "Permission denied" in app.json("/f/offpathd", ["check", file])[1]

    assert list(map(is_barred, [tokens, tls["key"], tls["certificate"]])) == [True, True, False]


def test_a_reload_takes_up_new_files_and_refuses_bad_ones(stage, up):
    tokens, tls = stage.private(TOKEN), stage.tls()
    route = {"path": "/", "function": "echo", "tokens": str(tokens)}
    manifest = {"functions": {"echo": {"command": ["offpath-echo"]}}, "routes": [route]}
    app = up({**manifest, "gateway": {"tls": tls}})

    def reload():
        return offpath("reload", env={"OFFPATH_STATE_DIR": str(app.state)})

    def statuses():
        return [app.request("/", None, bearer(token)).status for token in (TOKEN, OTHER)]

    with closing(app.connect()) as old:
        old.connect()
        tokens.write_text(OTHER)
        for name, file in stage.tls("rsa:2048").items():
            Path(tls[name]).write_bytes(Path(file).read_bytes())
        assert statuses() == [200, 401]
        assert reload().returncode == 0
        with pytest.raises(ssl.SSLCertVerificationError):
            statuses()
        old.request("GET", "/", None, bearer(TOKEN))
        assert old.getresponse().status == 401
    app.write({**manifest, "gateway": {"tls": tls}})
    assert statuses() == [401, 200]

    tokens.write_text("short")
    assert re.search(f"not reloaded.*{tokens}: the token on line 1", reload().stderr)
    app.write(manifest)
    assert "`gateway.tls` cannot come or go" in reload().stderr
    assert statuses() == [401, 200]

    # A worker's successor gets the last good files, not those on disk.
    os.kill(dead := app.pids()["gateway"], 9)
    eventually(lambda: app.pids()["gateway"] not in (dead, None) and app.status()["ready"])
    if app.tap:
        app.tap.plug()
    assert statuses() == [401, 200]


def test_a_preflight_needs_no_token_and_nothing_else_passes_for_one(app):
    asking = {"Origin": "https://shop.test", "Access-Control-Request-Method": "POST"}
    response = app.request("/private/echo", headers=asking, method="OPTIONS")
    assert response.status == 204
    assert "authorization" in response.headers["Access-Control-Allow-Headers"]
    assert "Access-Control-Allow-Credentials" not in response.headers
    assert app.request("/private/echo", method="OPTIONS").status == 401
    assert app.request("/private/echo", "body", asking, "OPTIONS").status == 401
    assert app.request("/private/echo", headers=asking).status == 401
