"""`offpath deploy` and the inventory target, over real SSH to a cluster shaped like NADINO's.

The nodes are stock Debian. Their virtual DPUs have our files already, as an image does; one is
reached through its host and one directly. The tests share the cluster, and each leaves it usable.
"""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomli_w

from harness import ROOT, eventually
from hosts_cluster import Cluster, port
from offpath.base import packages
from offpath.provision.image import payload
from offpath.targets.inventory.executor import SILENCE_S

pytestmark = [pytest.mark.root, pytest.mark.timeout(600)]

NODES = ["client", "ingress", "worker1", "worker2"]
MACHINES = sorted([*NODES, "worker1-dpu", "worker2-dpu"])
SERVING = [name for name in MACHINES if name != "client"]
GATEWAY = "http://10.99.2.13:8080"
PAGES = "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages"
PROBE = """\
import os, sys
from offpath.function import Function, Response

async def handle(request):
    key = os.path.join(os.environ["CREDENTIALS_DIRECTORY"], "cluster-key")
    try:
        open(key).close()
        verdict = "open"
    except PermissionError:
        verdict = "barred"
    where = f"{os.uname().nodename} 3.{sys.version_info.minor} {os.environ['OFFPATH_RDMA_ADDRESS']}"
    return Response(f"{open('greeting').read()} {where} {os.getuid() > 0} {verdict}")

Function().serve(handle)
"""
SLOW = """\
import subprocess
import sys
from offpath.function import Function, Response

Function().serve(lambda it: subprocess.call(["sleep", it.http().query]) or Response("slept"))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Provisioned once, with an app."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        app = {
            "nodes": ["a", "worker1"],
            "functions": {"probe": {"command": ["python3", "probe.py"], "node": "a"}},
            "routes": [{"path": "/", "function": "probe"}],
        }
        (cluster.home / "app/probe.toml").write_text(tomli_w.dumps(app))
        (cluster.home / "app/probe.py").write_text(PROBE)
        slow = {"functions": {"slow": {"command": ["python3", "slow.py"]}}}
        slow["routes"] = [{"path": "/", "function": "slow", "deadline": "60s"}]
        (cluster.home / "app/slow.toml").write_text(tomli_w.dumps(slow))
        (cluster.home / "app/slow.py").write_text(SLOW)
        (cluster.home / "app/greeting").write_text("{{ hello }}")
        cluster.first_changes = cluster.deploy(cluster.with_app())
        cluster.first = cluster.last
        yield cluster


@pytest.fixture(scope="module")
def idle(cluster):
    """The same with its app stopped, so the tests that need that app come first."""
    for name in SERVING:
        cluster[name].shell("systemctl stop offpath.service")
    assert eventually(lambda: not cluster.leftovers())
    for name in "worker1", "worker2":
        cluster.open_window(name)
    return cluster


def test_deploy_provisions_stock_machines_and_images_and_the_app_serves(cluster):
    assert sorted(cluster.first_changes) == MACHINES
    assert all(cluster.first_changes.values())
    assert cluster.first.stdout.endswith(f"serving {GATEWAY}\n")
    # Node `a` gets the worker that is left, and its function neither root nor the cluster key.
    assert cluster.get(GATEWAY) == "{{ hello }} worker2 3.10 10.99.1.12 True barred"
    assert 'node="ingress"' in cluster.get("http://10.99.0.13:7409/metrics")
    listening = cluster["ingress"].shell("ss --no-header --listening --tcp --numeric").split()
    assert {it for it in listening if it.endswith((":8080", ":7409"))} == {
        "10.99.2.13:8080",
        "10.99.0.13:7409",
    }
    assert cluster["client"].shell("command -v wrk")
    assert cluster["ingress"].shell("systemctl is-enabled nginx", check=False) == "disabled"
    assert cluster["worker1"].shell("systemctl is-enabled offpath.service") == "enabled"
    assert cluster["worker1"].shell(f"cat {PAGES}") == "32"
    assert f"{PAGES} - - - - 32" in cluster["worker1"].shell("cat /etc/tmpfiles.d/offpath-*")
    assert cluster["worker1"].shell("command -v runc")
    assert cluster["worker2"].path("/run/systemd/network/10-netplan-fabric.network").exists()
    assert cluster["worker2"].shell("cat /etc/offpath/netns-link") == "10.99.1.22:7479"
    assert cluster["worker1-dpu"].shell("uname -n; cat /etc/hostname").split() == 2 * [
        "worker1-dpu"
    ]
    assert " mtu 1400 " in cluster["worker1-dpu"].shell("ip link show fabric")
    assert not cluster["worker1-dpu"].path("/var/cache/offpath-files.tar").exists()


def test_secrets_are_private_and_only_where_they_are_needed(cluster):
    state = cluster.folder / "state/offpath/clusters/test"
    key = (state / "cluster-key").read_text()
    assert key != (state / "k3s-token").read_text()
    for file in [
        state / "cluster-key",
        *(cluster[it].path("/etc/offpath/secrets/cluster-key") for it in SERVING),
    ]:
        assert (file.read_text(), file.stat().st_mode & 0o777, file.stat().st_uid) == (
            key,
            0o600,
            0,
        )
    assert not cluster["client"].path("/etc/offpath/secrets/cluster-key").exists()
    assert key.strip() not in cluster.first.stdout + cluster.first.stderr
    # The SSH key lies in the app's folder.
    assert sorted(
        it.name for it in cluster["worker1"].path("/var/lib/offpath/app").glob("[!.]*")
    ) == [
        "app.toml",
        "greeting",
        "probe.py",
        "probe.toml",
        "slow.py",
        "slow.toml",
    ]


@pytest.mark.full
def test_a_second_deploy_changes_nothing(cluster):
    def processes():
        status = cluster.offpath("status", "--json", "--target", cluster.with_app())
        return {
            (it["machine"], it["name"], it["pid"]) for it in json.loads(status.stdout)["processes"]
        }

    before = processes()
    assert {"ingress", "worker1", "worker2"} == {machine for machine, _, _ in before}
    assert cluster.deploy(cluster.with_app()) == dict.fromkeys(MACHINES, 0)
    assert processes() == before


def test_deploy_waits_for_a_dpu_that_is_still_booting(cluster):
    dpu, output = cluster["worker1-dpu"], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    dpu.shell("systemctl stop ssh.service")
    with cluster.start("deploy", cluster.with_app(), "--check", **output) as deploy:
        try:
            first = deploy.stdout.readline()
        finally:
            dpu.shell("systemctl start ssh.service")
        assert first == "offpath: waiting up to 90 s for worker1-dpu to answer\n"
        assert deploy.stdout.read().endswith("nothing would change\n")


def test_check_shows_what_would_change_and_changes_nothing(cluster):
    def check(inventory):
        done = cluster.offpath("deploy", inventory, "--check")
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert check(cluster.with_app()) == "offpath: nothing would change\n"
    earlier = cluster["client"].path("/etc/sysctl.d/90-offpath-hugepages.conf")
    earlier.write_text("vm.nr_hugepages = 1024\n")
    cluster["client"].path("/etc/offpath/secrets/k3s-token").chmod(0o644)
    assert check(cluster.with_app()).splitlines()[1:] == [
        "  client: remove /etc/sysctl.d/90-offpath-hugepages.conf",
        "  client: deliver the secret k3s-token",
    ]
    assert earlier.exists()
    cluster.deploy(cluster.with_app(), "--only=client")
    assert check(cluster.with_app()) == "offpath: nothing would change\n"


def test_weight_reaches_the_deployed_app(cluster):
    target = ["--target", cluster.with_app()]
    assert cluster.offpath("weight", "default", 7, *target).returncode == 0
    assert json.loads(cluster.offpath("status", "--json", *target).stdout)["weights"] == {
        "default": 7
    }


def test_the_deployed_app_is_traced_from_a_machine_that_is_not_on_its_network(cluster):
    done = cluster.offpath("trace", "/", "--json", "--target", cluster.with_app())
    assert done.returncode == 0, done.stderr
    [trace] = json.loads(done.stdout)
    assert (trace["status"], trace["hops"][0]["machine"]) == (200, "ingress")


@pytest.mark.full
def test_dpus_that_boot_from_ram_are_recognised_through_their_hosts(cluster):
    names = ["worker1-dpu", "worker2-dpu"]
    for name in names:
        cluster[name].power_off()
        cluster[name].power_on()
        cluster[name].await_boot()
    changes = cluster.deploy(cluster.with_app(), *(f"--only={name}" for name in names))
    assert sorted(changes) == names
    for name in names:
        assert f"{name} has a new host key" in cluster.last.stderr
        assert cluster[name].path("/etc/offpath/machine").read_text() == f"{name}\n"
        assert cluster[name].shell("systemctl is-active offpath") == "active"


@pytest.mark.full
def test_a_node_with_another_host_key_is_refused_until_it_is_accepted(cluster):
    cluster["client"].shell(
        "rm /etc/ssh/ssh_host_*; ssh-keygen -q -t ed25519 -N '' -f /etc/ssh/ssh_host_ed25519_key"
    )
    done = cluster.offpath("deploy", cluster.with_app())
    assert done.returncode == 1
    assert "the host key of client has changed" in done.stderr
    assert "PLAY" not in done.stderr
    assert cluster.deploy(cluster.with_app(), "--only=Client", "--new-host-key=client") == {
        "client": 0
    }

    other = cluster.identity.with_suffix(".pub").read_text()
    pinned = cluster.inventory(cluster.changed("client", host_key=other), name="pinned")
    done = cluster.offpath("deploy", pinned, "--only=client", "--new-host-key=client")
    assert "the host key of client is not the inventory's `host_key`" in done.stderr


def test_the_programs_run_on_the_c_library_of_ubuntu_22_04():
    for file in payload.binaries("amd64").values():
        said = subprocess.check_output(["readelf", "--version-info", "--wide", file], text=True)
        needed = re.findall(r"Name: GLIBC_2\.(\d+)\S* +Flags: none", said)
        assert max(map(int, needed)) <= 35, file


def test_deploy_does_not_cut_off_the_port_that_it_comes_through(cluster):
    nodes = cluster.changed("ingress", external=port("management", "10.99.2.13"))
    done = cluster.offpath("deploy", cluster.inventory(nodes))
    assert done.returncode == 2
    assert "ingress is reached through management" in done.stderr


@pytest.mark.full
def test_the_service_keeps_tenants_apart(cluster):
    script = "! ls /var/lib/offpath-data && exec offpath-echo"
    functions = {it: {"tenant": it, "command": ["sh", "-c", script]} for it in "ab"}
    app = {"tenants": {"a": {}, "b": {}}, "functions": functions}
    app["routes"] = [{"path": "/", "function": "a"}]
    (cluster.home / "app/two.toml").write_text(tomli_w.dumps(app))
    cluster.deploy(cluster.with_app(), "--app", cluster.home / "app/two.toml")
    assert cluster.get(f"{GATEWAY}/?apart") == "apart"
    cluster.deploy(cluster.with_app())


@pytest.mark.full
def test_a_new_app_is_deployed_only_once_the_old_one_has_answered(cluster):
    cluster.deploy(cluster.with_app(), "--app", cluster.home / "app/slow.toml")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(cluster.get, f"{GATEWAY}/?40")
        eventually(lambda: "sleep 40" in cluster["worker1"].commands())
        cluster.deploy(cluster.with_app())
        assert reply.result() == "slept"


@pytest.mark.full
def test_a_deployed_app_stays_until_it_is_removed_by_name(cluster):
    cluster.deploy(cluster.inventory(), "--only=worker1-dpu")
    assert cluster["worker1-dpu"].path("/var/lib/offpath/app/app.toml").exists()
    cluster.deploy(cluster.with_app(), "--remove-app", "--only=worker1-dpu")
    assert not cluster["worker1-dpu"].path("/var/lib/offpath/app").exists()
    assert cluster["worker1-dpu"].shell("systemctl is-active offpath", check=False) == "inactive"


@pytest.mark.full
def test_an_app_is_replaced_whole_and_one_that_fails_is_reported(cluster):
    extra = cluster.home / "app/extra"
    extra.touch()
    cluster.deploy(cluster.with_app(), "--only=worker2")
    assert cluster["worker2"].path("/var/lib/offpath/app/extra").exists()
    extra.unlink()
    broken = cluster.home / "app/broken.toml"
    broken.write_text('[functions.lost]\ncommand = ["./absent"]\n')
    done = cluster.offpath("deploy", cluster.with_app(), "--app", broken, "--only=worker1")
    assert done.returncode == 1
    assert re.search('on worker1:.*"./absent" is not an executable', done.stderr, re.DOTALL)
    cluster.deploy(cluster.with_app(), "--only=worker2")
    assert not cluster["worker2"].path("/var/lib/offpath/app/extra").exists()


def examine(cluster, inventory, folder):
    done = cluster.offpath("doctor", "--target", inventory, "--out", folder / "findings.json")
    checks = json.loads((folder / "findings.json").read_text())["checks"]
    return done, {(it["machine"], it["check"]): it for it in checks}


def test_the_doctor_tries_every_machine_pair_and_pool(idle, tmp_path):
    done, found = examine(idle, idle.inventory(), tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert found["worker2", "RDMA device"]["detail"].startswith("mlx5_2:")
    assert found["worker2", "python"]["detail"].startswith("Python 3.10")
    assert sum(check == "pair" for _, check in found) == 10
    assert found["worker1, worker2", "engines on the DPUs"]["state"] == "ok"
    assert not idle.leftovers()


TRIALS = """
import pathlib, sys
from offpath.doctor import pools
from offpath.targets import Remote

with Remote.of(pathlib.Path(sys.argv[1]))(pathlib.Path(sys.argv[2])) as target:
    for channel in "tcp", "comch-event":
        found = pools._try(target, "comch-event", target.deploy_on_hosts, {"channel": channel})
        print(found.state)
        print(found.detail, file=sys.stderr)
"""


@pytest.mark.full
def test_the_trial_for_comch_passes_on_a_sound_channel_and_fails_on_a_missing_one(idle, tmp_path):
    command = [*idle.outside.enter, sys.executable, "-c", TRIALS, idle.inventory(), tmp_path]
    said = subprocess.check_output(command, env=idle.environment, text=True)
    assert said.split() == ["ok", "FAILED"]
    assert not idle.leftovers()


def test_the_doctor_names_the_machine_the_cause_and_the_cure(idle, tmp_path):
    idle["worker1-dpu"].shell("ip link set fabric mtu 1300")
    idle["client"].shell("mv /usr/bin/wrk /usr/bin/wrk.away")
    try:
        done, found = examine(idle, idle.inventory(), tmp_path)
    finally:
        idle["worker1-dpu"].shell("ip link set fabric mtu 1400")
        idle["client"].shell("mv /usr/bin/wrk.away /usr/bin/wrk")
    failed = {key: it for key, it in found.items() if it["state"] == "FAILED"}
    assert (done.returncode, set(failed)) == (
        1,
        {("client", "tools"), ("worker1-dpu", "fabric port")},
    )
    assert "FAILED client: tools: it lacks wrk\n       cure: run `offpath deploy`" in done.stdout


@pytest.mark.full
def test_fig16_brings_back_results(idle, tmp_path):
    done = idle.offpath(
        "run", "nadino/fig16", "--quick", "--target", idle.inventory(), "--out", tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert not idle.leftovers()
    folder = tmp_path / "nadino/fig16"
    result = json.loads((folder / "result.json").read_text())
    assert (result["status"], result["target"], result["fidelity"]) == (
        "ok",
        "inventory",
        "software",
    )
    assert "need RDMA" in result["missing"]["FUYAO-style"]
    on_dpu = result["claims"][-1]
    assert (on_dpu["verdict"], "virtual DPU" in on_dpu["note"]) == ("needs-hardware", True)
    with (folder / "data.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["series"] for row in rows} >= {
        "engine",
        "engine-dpu",
        "nightcore",
        "http",
    }
    for column in ("rps", "cpu_data_plane", "cpu_functions"):
        assert all(float(row[column]) > 0 for row in rows)
    assert (folder / "figure.svg").stat().st_size > 0
    assert "offpath: running" in (folder / "logs/repeat-0/engine-dpu@worker1-dpu.log").read_text()
    assert not (folder / "logs/repeat-0/engine@worker1-dpu.log").exists()
    machines = json.loads((tmp_path / "manifest.json").read_text())["machine"]["cluster"][
        "machines"
    ]
    assert {name: it["flavour"] for name, it in machines.items()} == {
        name: "stock" if name in NODES else "debian" for name in MACHINES
    }
    assert "worker2-dpu (virtual)" in (tmp_path / "report.html").read_text()

    again = idle.offpath("run", "--resume", "--out", tmp_path)
    assert (again.returncode, "give that --target again" in again.stderr) == (2, True)


@pytest.mark.full
def test_an_experiment_that_the_cluster_cannot_run_is_skipped_and_a_model_runs_here(idle, tmp_path):
    idle.offpath(
        "run",
        "nadino/fig12",
        "osmosis/fig4",
        "--quick",
        "--target",
        idle.inventory(),
        "--out",
        tmp_path,
    )
    skipped, model = (
        json.loads((tmp_path / it / "result.json").read_text())
        for it in ("nadino/fig12", "osmosis/fig4")
    )
    assert (skipped["status"], "need RDMA" in skipped["reason"]) == ("skipped", True)
    assert (model["status"], model["target"], model["fidelity"]) == ("ok", "local", "simulated")


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["fig6", "fig9", "fig11", "fig13", "fig14", "fig15", "fig17", "table2"]
)
def test_the_other_experiments_run_too(idle, tmp_path, name):
    # Each tenant of each app would need a window.
    inventory = idle.inventory(engines="auto" if name in {"fig6", "fig9", "fig13"} else "host")
    done = idle.offpath(
        "run", f"nadino/{name}", "--quick", "--target", inventory, "--out", tmp_path
    )
    assert f"nadino/{name}: ok" in done.stderr, done.stderr
    assert not idle.leftovers()


@contextmanager
def serving(cluster, app=ROOT / "examples/echo/app.toml", nodes=None, url=GATEWAY):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with cluster.start("up", app, "--target", cluster.inventory(nodes=nodes), **streams) as up:
        try:
            assert up.stdout.readline() == f"offpath: serving {url}\n", up.stderr.read()
            yield up
        finally:
            up.kill()


def test_up_serves_answers_and_leaves_nothing_after_ctrl_c(idle, tmp_path):
    app = tmp_path / "app.toml"
    shutil.copy(ROOT / "examples/echo/app.toml", app)
    with serving(idle, app) as up:
        assert idle.get(f"{GATEWAY}/echo?hello") == "hello"
        assert idle.offpath("weight", "echo", 5).returncode == 0
        app.write_text(app.read_text().replace('"/echo"', '"/again"'))
        assert idle.offpath("reload").returncode == 0
        assert idle.get(f"{GATEWAY}/again?hello") == "hello"
        status = json.loads(idle.offpath("status", "--json").stdout)
        assert (status["ready"], status["weights"]) == (True, {"echo": 5})
        assert {it["role"]: it["machine"] for it in status["processes"]} == {
            "gateway": "ingress",
            "agent": "worker1",
            "function": "worker1",
            "engine": "worker1-dpu",
        }
        [function] = [it["pid"] for it in status["processes"] if it["role"] == "function"]
        assert idle["worker1"].shell(f"stat --format=%U /proc/{function}/") == "offpath"
        os.killpg(up.pid, signal.SIGINT)
        assert up.wait() == 0
    assert not idle.leftovers()


@pytest.mark.full
def test_a_service_brings_its_packages_and_is_traced_and_reloaded_across_machines(
    idle, tmp_path, tmp_path_factory, monkeypatch
):
    code = Path(shutil.copy(ROOT / "tests/support/functions/on_fastapi.py", tmp_path))
    functions = {it: {"asgi": "on_fastapi:app", "node": it} for it in ("worker1", "worker2")}
    routes = [{"path": "/*", "function": "worker1"}]
    app = {"nodes": list(functions), "functions": functions, "routes": routes}
    (tmp_path / "app.toml").write_text(tomli_w.dumps(app))
    # One worker's Python is too old for the FastAPI that is installed here.
    (listed := tmp_path / packages.LISTED).write_text("fastapi\n")
    # The cluster's namespaces reach no index, so the cache is filled from here.
    cache = str(tmp_path_factory.mktemp("cache"))
    monkeypatch.setenv("XDG_CACHE_HOME", cache)
    monkeypatch.setitem(idle.environment, "XDG_CACHE_HOME", cache)
    packages.gather({listed.name: listed}, ["3.10", "3.11"])
    with serving(idle, tmp_path / "app.toml"):
        assert json.loads(idle.get(f"{GATEWAY}/items/a?count=1"))["name"] == "a"
        assert len(idle.get(f"{GATEWAY}/zeros?mib=2")) == 2 << 20
        [trace] = json.loads(idle.offpath("trace", "/broken", "--json").stdout)
        assert {it["machine"] for it in trace["hops"]} == {"ingress", "worker1-dpu", "worker1"}
        assert "a secret" in idle.offpath("logs", "worker1").stdout
        code.write_text(code.read_text().replace('"name": name', '"name": 2 * name'))
        assert idle.offpath("reload").returncode == 0
        assert json.loads(idle.get(f"{GATEWAY}/items/a?count=1"))["name"] == "aa"


def test_up_answers_an_open_request_before_it_stops(idle):
    with serving(idle, idle.home / "app/slow.toml") as up, ThreadPoolExecutor() as pool:
        reply = pool.submit(idle.get, f"{GATEWAY}/?6")
        eventually(lambda: "sleep 6" in idle["worker1"].commands())
        os.killpg(up.pid, signal.SIGINT)
        assert (reply.result(), up.wait()) == ("slept", 0)


@pytest.mark.full
def test_two_servers_are_enough(idle):
    nodes = {name: idle.nodes[name] for name in ("worker1", "worker2")}
    nodes["worker1"] = nodes["worker1"] | {"roles": ["worker", "ingress"]}
    with serving(idle, ROOT / "examples/boutique/app.toml", nodes, "http://10.99.0.11:8080"):
        assert "/product/KETTLE" in idle.get("http://10.99.0.11:8080/", "worker2")
        assert "0.0.0.0:8080" not in idle["worker1"].shell("ss --listening --tcp --numeric")
    assert eventually(lambda: not idle.leftovers())


@pytest.mark.full
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_run_that_is_interrupted_or_killed(idle, tmp_path, number):
    arguments = ["run", "nadino/fig13", "--target", idle.inventory(), "--out", tmp_path]
    with idle.start(*arguments, start_new_session=True) as run:
        try:
            eventually(lambda: any("wrk -t1" in it for it in idle["client"].commands()), 60)
        finally:
            os.killpg(run.pid, number)
    # Well before the executors would give up on a silent runner.
    assert eventually(lambda: not idle.leftovers(), SILENCE_S / 2)


@pytest.mark.full
def test_a_node_that_is_cut_off_is_named_and_ends_its_part_by_itself(idle, tmp_path):
    cable = idle.cable("ingress", "management")
    with serving(idle) as up:
        idle.outside.ip(f"link set {cable} down", "neighbour flush dev management")
        try:
            for command in (
                ["deploy"],
                ["run", "nadino/fig16", "--out", tmp_path / "run", "--target"],
            ):
                done = idle.offpath(*command, idle.inventory())
                assert done.returncode == 1
                assert done.stderr.startswith(
                    "offpath: cannot reach ingress (root@10.99.0.13 port 22)"
                )
            assert not (tmp_path / "run").exists()
            assert up.wait(3 * SILENCE_S) == 1
            assert "lost the connection to ingress" in up.stderr.read()
            assert eventually(lambda: not idle.leftovers(), SILENCE_S)
        finally:
            idle.outside.ip(f"link set {cable} up")
