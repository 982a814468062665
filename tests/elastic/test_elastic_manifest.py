"""The manifest's keys for start modes, scaling, handlers and direct queue pairs."""

import pytest
import tomli_w

from offpath import apps
from offpath.base.errors import UsageError

PROGRAM = 'command = ["true"]\n'
HANDLER = 'handler = "main.handler"\n'
OPT_IN = "\n[tenants.shop]\ndirect_rdma = true"


@pytest.fixture
def check(tmp_path):
    def check(text):
        (tmp_path / "app.toml").write_text(text)
        return apps.check(tmp_path / "app.toml")

    return check


@pytest.mark.parametrize(
    ("keys", "line", "cause"),
    [
        (PROGRAM + 'start = "hot"', 3, "one of `process`, `cold`, `warm`, `fork`"),
        (PROGRAM + "scale = { min = 3, max = 2 }", 3, "must be from 3 to 127, not 2"),
        (PROGRAM + "scale = { min = 0, max = 0 }", 3, "must be from 1 to 127, not 0"),
        (PROGRAM + "scale.max = 4000000000", 3, "to 127"),
        (PROGRAM + "scale.min = -1", 3, "invalid value"),
        (PROGRAM + "scale.target = 0", 3, "must be from 1"),
        (PROGRAM + "scale.keep_warm = 5", 3, "a time with its unit"),
        (PROGRAM + 'scale.keep_warm = "2 days"', 3, "must be from 0s to 1day"),
        (PROGRAM + "scale.most = 2", 3, "unknown key `most`"),
        (PROGRAM + "replicas = 2\nscale.max = 4", 3, "`replicas` or `scale`, not both"),
        (PROGRAM + 'scale.max = 127\nstart = "fork"', 3, "at most 127 instances"),
        (PROGRAM + 'volumes = ["absent"]\nstart = "cold"', 3, "absent is not a directory"),
        (PROGRAM + HANDLER, 2, "`command` or `handler`, not both"),
        ('handler = "main"', 2, "is not MODULE.NAME"),
        ('handler = "-c.x"', 2, "is not MODULE.NAME"),
        (PROGRAM + 'rdma.peers = ["7471"]' + OPT_IN, 3, "only a function with `handler`"),
        (HANDLER + 'rdma.peers = ["7471"]', 3, "`direct_rdma = true` in [tenants.default]"),
        (HANDLER + "rdma.peers = []" + OPT_IN, 3, "1 to 16 peers"),
        (HANDLER + 'rdma.peers = ["store:1"]' + OPT_IN, 3, "is not IP:PORT or PORT"),
        (HANDLER + 'rdma = { peers = ["1", "2"], queue_pairs = 1 }' + OPT_IN, 3, "from 2 to 256"),
        (HANDLER + 'rdma = { peers = ["1"], spare = 9 }' + OPT_IN, 3, "from 0 to 8"),
        ('lambda = "app.toml"\nstart = "fork"', 3, "is not for a lambda"),
    ],
)
def test_a_wrong_key_is_refused_with_place_and_cause(check, keys, line, cause):
    with pytest.raises(UsageError) as refusal:
        check(f"[functions.f]\n{keys}")
    assert f"app.toml:{line}:" in str(refusal.value)
    assert cause in str(refusal.value)


def test_defaults_are_filled_in_and_only_names_of_things_keep_their_case(check, tmp_path):
    (tmp_path / "Data").mkdir()
    filled = check(
        '[functions.f]\nHandler = "Main.Handle"\nSTART = "Fork"\nScale.Min = 0\n'
        'volumes = ["Data"]\nrdma = { peers = ["7471"], queue_pairs = 1 }' + OPT_IN
    )
    function = filled["functions"]["f"]
    assert (function["start"], function["command"][-1]) == ("fork", "Main.Handle")
    assert function["scale"] == {"min": 0, "max": 1, "target": 8, "keep_warm": "1m"}
    assert function["volumes"] == [str(tmp_path / "Data")]
    assert check(tomli_w.dumps(filled)) == filled
