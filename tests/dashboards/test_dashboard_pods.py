"""The dashboard of split pods, against real daemons and brokers. It needs root."""

import json
import time

import pytest

from brokers import Pair, talk
from harness import ROOT, eventually
from split_pods import METRICS, Machine
from viewer import Dashboard, View, assert_filled_and_sensitive_to_names

pytestmark = pytest.mark.root

BOARD = json.loads((ROOT / "dashboards/json/pods.json").read_text())
BROKER_METRICS = "127.0.0.1:9101"


def watch(folder):
    """Gives what is shown of the host's daemon, and of two paired brokers with one connection."""
    scraped = ["--scrape", METRICS, "--scrape", f"HTTP://{BROKER_METRICS}/metrics"]
    with Pair(folder) as pair, Dashboard(folder, *scraped) as dashboard:
        dpu, host = pair.broker("dpu"), pair.broker("host", more=["--metrics", BROKER_METRICS])
        eventually(lambda: dpu.status()["partner"])
        client, server = host.program(), dpu.program()
        client.connect_to(server)
        talk(client, server)
        seen = "count_over_time(up[1m]) > 2 and on () offpath_socket_written_bytes_total > 0"
        eventually(lambda: len(dashboard.prometheus.now(seen)) == 2, 60)
        prometheus = dashboard.prometheus.at(time.time())
        assert_filled_and_sensitive_to_names(prometheus, BOARD)
        view = View(prometheus, BOARD)
        return {
            title: prometheus.now(view.expand(view.panel(title)["targets"][0]["expr"]))
            for title in ("Halves", "Bound ports", "Fast connections")
        }


def test_every_panel_shows_a_split_pod_and_would_miss_a_renamed_metric(tmp_path):
    (tmp_path / "daemons").mkdir()
    with Machine(tmp_path / "daemons") as machine:
        pod = machine.start().pod().join()
        pod.dpu.serve(40000)
        pod.await_ports(dpu=["tcp/40000"])
        # The daemon serves its metrics on the loopback of its node.
        shown = machine.host.call(lambda: watch(tmp_path))
    assert {it["state"]: value for it, value in shown["Halves"] if value} == {"joined": 1}
    assert {it["held"]: value for it, value in shown["Bound ports"] if value} == {"remote": 1}
    assert [value for _, value in shown["Fast connections"]] == [1]
