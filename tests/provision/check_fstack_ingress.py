"""The F-Stack series on an inventory's ingress. Only `ci/check-fstack` runs this.

A tap device stands for the port. It is plugged into the switch whenever a process has made it.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from hosts_cluster import Cluster
from offpath import installation
from offpath.lab import fstack, fstack_port
from offpath.provision.kubernetes import programs
from paper_runs import read

pytestmark = pytest.mark.timeout(900)

FORGETFUL = "base_reachable 200 delay_probe 100 retrans 100"
# DPDK gives both ends of the tap one MAC address.
PLUG = """
mkdir -p /dev/net && mknod /dev/net/tun c 10 200
ip link add switch type bridge && ip link set switch up && ip link set port master switch up
while sleep 0.2; do
  ip -oneline link show dtap0 2>/dev/null | grep -qv 'master.*02:00:00:00:00:01' || continue
  ip link set dtap0 address 02:00:00:00:00:01 master switch up
done
"""


def install_fstack(host):
    nginx = Path(os.environ["FSTACK_DIR"], "nginx_fstack/sbin/nginx")
    drivers = [it for it in Path("/usr/lib").glob("*/dpdk/pmds-*/*.so.*") if not it.is_symlink()]
    drivers = [it for it in drivers if "net_tap" in it.name or "mempool_ring" in it.name]
    files = programs.libraries([nginx, Path(installation.offpathd()), *drivers], "amd64")
    files |= {fstack_port.NGINX: nginx} | {str(it): it for it in drivers}
    for name, source in files.items():
        if not (copy := host.path(name)).exists() and not copy.is_symlink():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)
    config = fstack.Tap(0).config(idle_sleep_us=100).replace("198.18.0.", "10.99.1.")
    host.path(fstack_port.CONFIG).write_text(config)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The client is on the fabric, and so is F-Stack's port."""
    with Cluster(tmp_path_factory.mktemp("fstack")) as cluster:
        ingress = cluster["ingress"]
        cluster.outside.ip(
            f"link add to-port type veth peer name port netns {ingress.network.pid}",
            "link set to-port master fabric up",
        )
        cluster.nodes["client"]["fabric"] = {"interface": "fabric", "address": "10.99.1.14/24"}
        for node in cluster.nodes.values():
            node["fabric"]["mtu"] = 1500
        # `deploy` gives every machine the same offpathd, which needs DPDK.
        for host in cluster.all.values():
            install_fstack(host)
            # Unlike a port, each new tap has another MAC address.
            host.network.ip(f"ntable change name arp_cache dev fabric {FORGETFUL}")
        enter = ["nsenter", "--all", f"--target={ingress.pid}"]
        plug = cluster.enter_context(subprocess.Popen([*enter, "sh", "-c", PLUG]))
        cluster.callback(plug.kill)
        cluster.deploy(cluster.inventory(engines="host"))
        yield cluster


@pytest.mark.parametrize(
    ("name", "baseline"), [("fig13", "f-ingress"), ("fig14", "f-ingress"), ("table2", "engine-f")]
)
def test_its_series_are_measured(cluster, tmp_path, name, baseline):
    options = ["--quick", "--set=repeats=2", "--target", cluster.inventory(engines="host")]
    done = cluster.offpath("run", f"nadino/{name}", *options, "--out", tmp_path)
    assert f"nadino/{name}: ok" in done.stderr, done.stderr
    _, samples = read(tmp_path, f"nadino/{name}")
    for series in ("gateway-f", baseline):
        assert max(samples.where(series=series).distinct("rps")) > 0
    assert not cluster.leftovers()
