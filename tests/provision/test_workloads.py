"""HeteroPod's and λ-NIC's experiments on an inventory that `deploy --workloads` has provisioned."""

import pytest

from hosts_cluster import Cluster
from offpath.provision import workloads
from offpath.runner import catalogue
from paper_runs import read

pytestmark = [pytest.mark.full, pytest.mark.root, pytest.mark.timeout(900)]

ON_KUBERNETES = "heteropod/fig11"
NAMES = [it.id for it in catalogue.select(["heteropod", "lambda-nic"]) if it.id != ON_KUBERNETES]
ON_THE_HOST = {"heteropod/table1", "lambda-nic/table4"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("workloads")) as cluster:
        # As if it were stock. The other DPU has an image, and runs nothing.
        cluster["worker1-dpu"].shell("rm /etc/offpath/flavour")
        for name in ("worker1", "worker1-dpu"):
            cluster[name].shell(
                "mount --bind /proc/sys/net /proc/sys/net && mount -o remount,bind,rw /proc/sys/net"
            )
        for node in (cluster.nodes["worker1"], cluster.nodes["worker2"]):
            node["fabric"]["mtu"] = node["dpu"]["fabric"]["mtu"] = 1500
        cluster.deploy(cluster.inventory(), "--workloads")
        yield cluster


def test_no_server_that_it_has_installed_starts_at_boot(cluster):
    states = cluster["worker1"].shell(f"systemctl is-enabled {' '.join(workloads.SERVERS)}", False)
    assert states.split() == ["disabled"] * len(workloads.SERVERS)


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_on_the_machines_and_leaves_nothing(cluster, tmp_path, name):
    options = ["--quick", "--set=repeats=2", "--target", cluster.inventory(), "--out", tmp_path]
    done = cluster.offpath("run", name, *options)
    assert f"{name}: ok" in done.stderr, done.stderr
    result, _ = read(tmp_path, name)
    assert (result["target"], result["fidelity"]) == ("inventory", "software")
    assert "worker1" in result["machines"]
    assert ("worker1-dpu" in result["machines"]) == (name not in ON_THE_HOST)
    assert not cluster.leftovers()


def test_figure_11_says_that_these_machines_have_no_kubernetes(cluster, tmp_path):
    options = ["--quick", "--target", cluster.inventory(), "--out", tmp_path]
    done = cluster.offpath("run", ON_KUBERNETES, *options)
    assert f"{ON_KUBERNETES}: skipped: it needs" in done.stderr
    assert not cluster.leftovers()
