"""Only responses of 2xx are throughput."""

import pytest

from offpath.lab import wrk
from offpath.targets import Local
from scripted_server import answering, empty


@pytest.mark.parametrize("bad", [empty(302), empty(404), empty(503), b""])
def test_other_statuses_and_socket_errors_are_counted_apart(tmp_path, bad):
    turns = [(0, empty(200)), (0, empty(204)), (0, bad)]
    with Local(tmp_path) as target, answering(turns) as service:
        sample = wrk.load(target, service, "/", 1, 0.5)
    assert sample["errors"] > 0
    assert sample["rps"] * sample["seconds"] == pytest.approx(2 * sample["errors"], abs=3)


def test_wrk_runs_no_lua_for_a_path_that_is_said_not_to_redirect(tmp_path):
    with Local(tmp_path) as target, answering([(0, empty(302))]) as service:
        assert wrk.load(target, service, "/", 1, 0.2, may_redirect=False)["errors"] == 0
