"""Bad keys, tokens and settings of the ingress are refused before anything starts."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tomli_w

from offpath import apps, installation

GOOD = "s3cret-0123456789"


@pytest.fixture
def refusal(tmp_path):
    """What `up` says of a manifest with these settings, and whether `check` says the same."""

    def refusal(gateway=(), status=2, also_check=True, **route):
        manifest = {
            "gateway": {"listen": "127.0.0.1:0", **dict(gateway)},
            "functions": {"f": {"command": ["touch", "started"]}},
            "routes": [{"path": "/", "function": "f", **route}],
        }
        (tmp_path / "app.toml").write_text(tomli_w.dumps(manifest))
        said = set()
        for command in ["up", "check"] if also_check else ["up"]:
            done = subprocess.run(
                [installation.offpathd(), command, tmp_path / "app.toml"],
                env={**os.environ, "OFFPATH_STATE_DIR": str(tmp_path / "state")},
                capture_output=True,
                text=True,
                timeout=20,
            )
            assert (done.returncode, done.stdout) == (status, ""), done.stderr
            said.add(done.stderr)
        assert not (tmp_path / "started").exists()
        [message] = said
        assert "s3cret" not in message
        return message

    return refusal


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# none yet\n", "has no token"),
        (f"{GOOD}\ns3cret\n".encode(), "the token on line 2 has fewer than 16"),
        (f"Bearer {GOOD}\n".encode(), "line 1 is not one token"),
        (f"# café\n{GOOD}".encode("latin-1"), "save tokens as UTF-8"),
        (f"{GOOD}\n".encode() * 1025, "more than 1024 tokens"),
        (b"#" * (2 << 20), "longer than 1 MiB"),
    ],
    ids=["empty", "short", "two words", "Latin-1", "many", "long"],
)
def test_a_bad_file_of_tokens(refusal, tmp_path, content, cause):
    (tmp_path / "Tokens").write_bytes(content)
    message = refusal(tokens="Tokens")
    assert f"{tmp_path}/Tokens: " in message
    assert cause in message


def test_a_file_that_cannot_be_read(refusal, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tokens="pipe")
    assert "absent: cannot be read" in refusal(tokens="absent")
    assert "routes.0.tokens: must be the path of a file" in refusal(tokens="")


def test_a_bad_key_or_certificate(refusal, stage, tmp_path):
    def converted(*options):
        command = ["openssl", "pkey", "-in", good["key"], "-out", tmp_path / "key", *options]
        subprocess.run(command, check=True)
        return "key"

    def said(**files):
        return refusal({"tls": good | files})

    good = stage.tls()
    assert "is not the key of the first certificate" in said(key=stage.tls()["key"])
    assert "no `BEGIN CERTIFICATE` block" in said(certificate=good["key"])
    assert "no whole `BEGIN PRIVATE KEY` block" in said(key=good["certificate"])
    assert "has a passphrase" in said(key=converted("-aes128", "-passout", "pass:s3cret"))
    assert "to PEM with `openssl`" in said(key=converted("-outform", "DER"))
    assert "RSA of 2048 to 4096 bits" in said(**stage.tls("rsa:1024"))
    (tmp_path / "cut").write_text(Path(good["certificate"]).read_text()[:200])
    assert "damaged PEM block" in said(certificate="cut")


def test_one_file_from_windows_may_hold_both(stage, tmp_path):
    text = "".join(Path(file).read_text() for file in stage.tls("ed25519").values())
    (tmp_path / "Both.PEM").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "app.toml").write_text("""
        gateway.TLS = { Certificate = "Both.PEM", Key = "Both.PEM" }
        functions.f.command = ["true"]
        routes = [{ path = "/", function = "f", rate_limit.requests = 7 }]
    """)
    checked = apps.check(tmp_path / "app.toml")
    assert checked["gateway"]["tls"]["key"] == str(tmp_path / "Both.PEM")
    assert checked["routes"][0]["rate_limit"] == {"requests": 7, "per": "1s", "burst": 7}
    assert "PRIVATE" not in json.dumps(checked)


@pytest.mark.parametrize(
    ("limit", "key"),
    [
        ({"requests": 0}, "requests"),
        ({"requests": 1, "burst": 0}, "burst"),
        ({"requests": 1, "per": "2days"}, "per"),
    ],
)
def test_a_bad_rate_limit(refusal, limit, key):
    assert f"routes.0.rate_limit.{key}: must be from" in refusal(rate_limit=limit)


def test_bad_settings_for_fstack(refusal, tmp_path):
    gateway = {"fstack": {"config": "F.ini"}, "listen": "198.18.0.2:80"}
    assert "has one worker" in refusal(gateway | {"workers": {"max": 2}})
    assert "F.ini: cannot be read" in refusal(gateway, also_check=False)
    (tmp_path / "F.ini").touch()
    on_loopback = gateway | {"listen": "127.0.0.1:80"}
    assert "cannot be reached at 127.0.0.1:80" in refusal(on_loopback, also_check=False)
    # A build with F-Stack gets as far as the empty file.
    cause = apps.ask("probe")["fstack"] or "failed 3 times"
    assert cause in refusal(gateway, status=1, also_check=False)
