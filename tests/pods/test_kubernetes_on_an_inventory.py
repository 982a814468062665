"""Figure 11 over SSH, on machines that run a Kubernetes of their own."""

import os
import subprocess
import sys

import pytest
import tomli_w

from harness import eventually
from offpath import installation
from offpath.kubernetes.cluster import EXTENDED, Cluster
from paper_runs import read

pytestmark = [pytest.mark.full, pytest.mark.root, pytest.mark.lambdas, pytest.mark.timeout(900)]

WORKERS = ["left", "right"]
#: The nodes share this machine's /tmp, where real ones would each have their own.
SERVE = """
mkdir /run/sshd /run/tmp /run/tmp.work
mount -t overlay -o lowerdir=/tmp,upperdir=/run/tmp,workdir=/run/tmp.work overlay /tmp
echo 'sshd:x:990:65534::/run/sshd:/bin/false' >>/etc/passwd
exec "$@"
"""


def start_sshd(cluster, node, key):
    settings = {
        "ListenAddress": node.address,
        "HostKey": key,
        "AuthorizedKeysFile": f"{key}.pub",
        "StrictModes": "no",
        "SetEnv": f"KUBECONFIG={cluster.api.admin} PATH={installation.search_path()}",
    }
    sshd = [installation.which("sshd"), "-D", "-f/dev/null"]
    sshd += [f"-o{name}={value}" for name, value in settings.items()]
    process = subprocess.Popen([*node.enter, "unshare", "--mount", "sh", "-ec", SERVE, "-", *sshd])
    cluster.callback(process.wait)
    cluster.callback(process.kill)
    eventually(lambda: cluster.network.accepts(node.address, 22))


@pytest.fixture
def cluster(tmp_path):
    """As in the images, its default scheduler asks the extender."""
    subprocess.run(["ssh-keygen", "-q", "-ted25519", "-N", "", "-f", tmp_path / "key"], check=True)
    with Cluster(tmp_path / "logs", [*WORKERS, "left-dpu"]) as cluster:
        cluster.boot()
        cluster.join()
        cluster.install(["extender"])
        for scheduler in ("default-scheduler", EXTENDED):
            cluster._processes.stop(scheduler)
        cluster.api.start_scheduler("default-scheduler", cluster.nodes["left-dpu"].address)
        for name in WORKERS:
            start_sshd(cluster, cluster.nodes[name], tmp_path / "key")
        yield cluster


def test_pods_start_on_its_workers_and_leave_nothing(cluster, tmp_path):
    nodes = {}
    for name, roles in zip(WORKERS, (["worker"], ["worker", "control"]), strict=True):
        ip = cluster.nodes[name].address
        nodes[name] = {"roles": roles, "address": ip, "fabric": {"address": f"{ip}/24"}}
    tables = {"cluster": {"name": "lab", "fabric": "tcp"}, "ssh": {"identity": "key"}}
    (tmp_path / "lab.toml").write_text(tomli_w.dumps(tables | {"nodes": nodes}))

    def images():
        return [cluster.nodes[it].ctr("images", "list", "--quiet") for it in WORKERS]

    before = images()
    command = [*cluster.network.prefix, sys.executable, "-m", "offpath", "run", "heteropod/fig11"]
    command += [
        "--quick",
        "--set=repeats=2",
        f"--target={tmp_path}/lab.toml",
        f"--out={tmp_path}/o",
    ]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / "state")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "heteropod/fig11: ok" in done.stderr, done.stderr

    result, samples = read(tmp_path / "o", "heteropod/fig11")
    assert (result["target"], result["machines"]) == ("inventory", ["left", "left-dpu", "right"])
    pulled = {it: samples.where(series=it).distinct("pulled") for it in samples.distinct("series")}
    assert (pulled["cached"], pulled["uncached"], pulled["aware"]) == ([0], [1], [0])
    assert 1 in pulled["default"]
    assert (cluster.api.pods(), images()) == ([], before)
