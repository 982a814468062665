"""An app in parts, all on loopback, with sealed memfds in place of devdax windows."""

import fcntl
import mmap
import os
import socket
import subprocess
from contextlib import ExitStack

import pytest

from checked_load import Load, Relayer, kill_each
from harness import App, eventually, offpath

KEY = "5a" * 32
WINDOW = 40 << 20
FUNCTIONS = {"front": {"node": "a"}, "side": {"node": "a"}, "back": {"node": "b"}}
PARTS = [("ingress", "ingress"), ("dpu", "a"), ("host", "a"), ("worker", "b")]


class Cluster:
    """Node a is a host and its DPU; node b is one machine."""

    def __init__(self, stage, cleanup):
        self.stage, self.cleanup, self.parts = stage, cleanup, {}
        network = {"fabric": "tcp", "channel": "tcp"}
        self.manifest = stage.probes(FUNCTIONS, nodes=["a", "b"], network=network)
        self.nodes = {
            "a": {key: self.reserve() for key in ("agent", "engine", "fabric")},
            "b": {"fabric": self.reserve()},
        }
        self.window = os.memfd_create("window", os.MFD_ALLOW_SEALING)
        cleanup.callback(os.close, self.window)
        os.write(self.window, b"\xff" * WINDOW)
        fcntl.fcntl(self.window, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)

    def reserve(self):
        holder = self.cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def start(self, role, node, /, **changes):
        site = {"key": KEY, "role": role, "node": node, "nodes": self.nodes}
        if role in {"host", "dpu"}:
            site["windows"] = {"default": f"/proc/{os.getpid()}/fd/{self.window}"}
        part = App(self.stage, self.manifest, as_nobody=False, site=site | changes)
        self.parts[role] = self.cleanup.push(part)
        return part

    def start_all(self):
        for role, node in PARTS:
            self.start(role, node)
        for part in self.parts.values():
            eventually(lambda: "offpath: running" in part.log or "offpath: serving" in part.log)  # noqa: B023
        self.ingress = self.parts["ingress"].__enter__()
        self.address, self.connect = self.ingress.address, self.ingress.connect
        return self

    def status(self):
        return {"ready": all(part.status()["ready"] for part in self.parts.values())}

    def pids(self):
        return {name: pid for part in self.parts.values() for name, pid in part.pids().items()}

    def is_idle(self):
        host, dpu = (self.parts[role].status()["pools"][0] for role in ("host", "dpu"))
        whole = [*self.parts["worker"].in_use(), *self.ingress.in_use()]
        return host["taken"] is not None and host["taken"] == dpu["posted"] and whole == [0, 0]


@pytest.fixture
def cluster(stage):
    with ExitStack() as cleanup:
        yield Cluster(stage, cleanup)


def test_each_part_runs_its_own_processes_and_payloads_land_in_the_window(cluster):
    cluster.start_all()
    assert {role: set(part.pids()) for role, part in cluster.parts.items()} == {
        "ingress": {"gateway"},
        "dpu": {"engine@a"},
        "host": {"agent@a", "front", "side"},
        "worker": {"agent@b", "engine@b", "back"},
    }
    assert cluster.ingress.request("/front/relay?back,side", "a needle").body == b"a needle"
    with mmap.mmap(cluster.window, WINDOW) as memory:
        assert memory.find(b"a needle") > 0
        assert memory.find(b"\xff" * 64) == -1, "the last user's bytes are wiped"


def test_the_parts_survive_the_death_of_each_process_and_of_the_whole_dpu(cluster):
    with Load(cluster.start_all(), Relayer).running("/front/relay?back") as load:
        kill_each(cluster, load, [[name] for name in cluster.pids()])
        functions = cluster.parts["host"].pids()
        cluster.parts["dpu"].process.kill()
        eventually(lambda: not cluster.parts["host"].status()["ready"])
        cluster.start("dpu", "a")
        load.await_service(20)
        assert cluster.parts["host"].pids() == functions
    eventually(cluster.is_idle)


def test_a_wrong_key_is_named_with_its_cure(cluster):
    cluster.start("host", "a")
    stranger = cluster.start("dpu", "a", key="00" * 32)
    assert stranger.process.wait(20) == 1
    assert "another cluster key or node; give a host and its DPU the same" in stranger.log
    cluster.start("dpu", "a")
    worker = cluster.start("worker", "b", key="00" * 32)
    eventually(lambda: "another cluster key; give every node the same one" in worker.log)


@pytest.mark.parametrize(
    ("changes", "network", "cause"),
    [
        ({"node": "c"}, {}, "no node `c` for this role; it has a, b, ingress"),
        ({"key": "short"}, {}, "site.json"),
        ({"windows": {}}, {}, "no device for tenant `default`"),
        ({"nodes": {}}, {}, "no addresses for `a`"),
        ({}, {"channel": "ring"}, "set `network.channel` to `tcp`"),
        ({}, {"fabric": "soft"}, "stays on one machine"),
    ],
)
def test_a_site_that_cannot_work_is_refused_before_anything_starts(
    cluster, changes, network, cause
):
    cluster.manifest["network"] |= network
    part = cluster.start("host", "a", **changes)
    assert part.process.wait(20) == 2
    assert cause in part.log


def test_a_window_that_is_too_small_is_named(cluster):
    cluster.manifest["tenants"] = {"default": {"buffers": 2048}}
    part = cluster.start("host", "a")
    assert part.process.wait(20) == 1
    assert "lower its `buffers` or give it a larger window" in part.log


def test_a_function_cannot_open_a_window(stage, tmp_path):
    for name in ("window", "beside"):
        (tmp_path / name).touch()
    script = 'cat beside && echo > "$0/beside" && ! cat window && ! cat "$0/../${0##*/}/window"'
    command = ["--bar", tmp_path / "window", "--", "/bin/sh", "-c", script, tmp_path]
    confine = [stage.path / "offpathd", "confine", "--parent", str(os.getpid()), *command]
    done = subprocess.run(confine, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("Permission denied")) == (0, 2)


def test_only_the_operator_changes_a_weight(stage, up):
    app = up(stage.probes({"one": {"env": {"PATH": str(stage.path)}}}))
    assert app.json("/one/offpathd", ["weight", "default", "9"]) == [
        2,
        "offpath: a function may not inspect or change its app\n",
    ]
    env = {"OFFPATH_STATE_DIR": str(app.state)}
    for arguments, cause in [(["other", 2], "the app has default"), (["default", 0], "from 1 to")]:
        refused = offpath("weight", *arguments, env=env)
        assert (refused.returncode, cause in refused.stderr) == (2, True)
    assert app.status()["weights"] == {"default": 1}
    offpath("weight", "DEFAULT", 7, env=env, check=True)
    assert app.status()["weights"] == {"default": 7}
