import json
import tomllib

import pytest
import tomli_w

from harness import ROOT, offpath
from offpath import apps
from offpath.base.errors import UsageError

GOOD = """\
[tenants.shop]
buffers = 64

[functions.hello]
command = ["true"]
env = { Mixed = "Case" }

[[routes]]
path = "/Hello"
function = "hello"
"""


@pytest.fixture
def check(tmp_path):
    def check(content):
        file = tmp_path / "app.toml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return apps.check(file)

    return check


@pytest.mark.parametrize(
    "file", sorted(ROOT.glob("examples/*/app.toml")), ids=lambda it: it.parent.name
)
def test_checked_output_is_a_manifest_that_means_the_same(file, check):
    filled = json.loads(offpath("check", file).stdout)
    assert filled["network"]["scheduler"] == "dwrr"
    assert set(filled["functions"]) == set(tomllib.loads(file.read_text())["functions"])
    assert check(tomli_w.dumps(filled)) == filled


@pytest.mark.parametrize(
    ("old", "new", "place", "cause"),
    [
        ("buffers =", "bufers =", "2:1", "unknown key `bufers`, expected one of"),
        (
            'function = "hello"',
            'function = "helo"',
            "10:12",
            "no function `helo`; the manifest has `hello`",
        ),
        ("= 64", '= 65536\nbuffer_size = "16 MiB"', "2:11", "this machine's memory is"),
        ("= 64", '= "many"', "2:11", "invalid type"),
        ("= 64", "= 1", "2:11", "must be from 2 to 65536, not 1"),
        ("= 64", '= 64\nbuffer_size = "17MiB"', "3:15", "from 64 B to 16 MiB"),
        ("= 64", '= 64\nbuffer_size = "big"', "3:15", "not a size"),
        ("= 64", "= 64\nweight = 0", "3:10", "must be from 1"),
        ("= 64", '= 64\nallow = ["shop", "nobody"]', "3:18", "no tenant `nobody`"),
        ("= 64", "= 64\nBuffers = 32", "2:1", "given twice"),
        ('["true"]', '["no-such-program"]', "5:11", "no program"),
        ('["true"]', "[]", "5:11", "must name a program"),
        ('command = ["true"]', "", "4:1", "command: must name a program"),
        ('["true"]', '["true"]\nnode = "far"', "6:8", "no node `far`"),
        ('["true"]', '["true"]\nreplicas = 500', "6:12", "at most 127 instances"),
        ('"/Hello"', '"hello"', "9:8", "must start with `/`"),
        ('"/Hello"', '"/Hello"\ndeadline = 5', "10:12", "a time with its unit"),
        ("[tenants.shop]", "[tenants.shop", "1:14", "expected"),
        ("[tenants.shop]", '[tenants."a b"]', "1:1", "a name is"),
        ("[tenants.shop]", "[tenants.other]\n[tenants.shop]", "5:1", "more than one tenant"),
        ("[tenants.shop]", 'network.fabric = "ib"\n[tenants.shop]', "1:18", "`tcp`, `verbs`"),
        ("[tenants.shop]", "network.queue_pairs = 0\n[tenants.shop]", "1:23", "from 1 to 16"),
        (
            "[tenants.shop]",
            'network = { fabric = "tcp", transfer = "write-lock" }\n[tenants.shop]',
            "1:40",
            "need the `soft` or `verbs` fabric",
        ),
        ("[tenants.shop]", "version = 2\nnews = 1\n[tenants.shop]", "1:11", "version 1, not 2"),
    ],
)
def test_a_wrong_manifest_is_refused_with_file_place_and_cause(check, old, new, place, cause):
    with pytest.raises(UsageError) as refusal:
        check(GOOD.replace(old, new))
    assert f"app.toml:{place}: " in str(refusal.value)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("[tenants.shop]\nbuffers", "[Tenants.Shop]\nBUFFERS").replace(
            '"hello"', '"HELLO"'
        ),
        'network.scheduler = "DWRR"\n' + GOOD.replace("= 64", '= 64\nbuffer_size = "32kib"'),
    ],
    ids=["BOM", "UTF-16", "CRLF", "keys and names in capitals", "values in another case"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(check, saved):
    clean = check(GOOD)
    assert check(saved) == clean
    assert (clean["functions"]["hello"]["env"], clean["routes"][0]["path"]) == (
        {"Mixed": "Case"},
        "/Hello",
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "1 to 1024 functions"),
        (b"# caf\xe9", "1:6: not UTF-8"),
        (b"#" * (2 << 20), "at most 1 MiB"),
    ],
    ids=["empty", "Latin-1", "huge"],
)
def test_what_is_no_manifest_is_refused(check, content, cause):
    with pytest.raises(UsageError, match=cause):
        check(content)


@pytest.mark.parametrize("command", ["check", "up"])
def test_nothing_starts_and_the_exit_status_is_2(tmp_path, command):
    file, state = tmp_path / "app.toml", tmp_path / "state"
    file.write_text(GOOD.replace("buffers", "bufers"))
    done = offpath(command, file, env={"OFFPATH_STATE_DIR": str(state)})
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith(f"offpath: {file}:2:1: unknown key")
    assert not state.exists()
