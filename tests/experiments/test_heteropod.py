"""HeteroPod's experiments and hetero-socket's benchmarks measure what they say that they do."""

import json
import os
from dataclasses import replace

import pytest

from harness import offpath
from offpath import installation
from offpath.errors import OffpathError
from offpath.lab import runner, sockets
from offpath.lab.namespaces import Namespace
from offpath.results import datafile
from offpath.results.samples import Samples
from offpath.targets import Local
from offpath_experiments.heteropod import fig7, fig8, fig9, fig10, fig12, table1

IS_ROOT = os.geteuid() == 0
PROGRAMS = ["python3", "node", "nginx", "haproxy", "redis-server", "memcached"]
PROGRAMS += ["envoy"] * bool(installation.which("envoy"))
#: Whichever test comes first waits for the run that they share.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(quick_run):
    return quick_run("heteropod")


def read(run, name):
    folder = run / "heteropod" / name
    result = json.loads((folder / "result.json").read_text())
    assert result["status"] == "ok", result["reason"]
    return result, Samples(datafile.read(folder / "data.csv"))


class Unprivileged(Local):
    """Its processes see themselves as a user who is not root, and have no capability."""

    def __init__(self, logs):
        super().__init__(logs)
        self._user = []
        if IS_ROOT:
            user = ["unshare", "--map-user=1000", "--map-group=1000"]
            pid = super().start("user", [*user, "sh", "-c", "echo ready; exec sleep infinity"])
            self.await_output("user", "(ready)")
            self._user = ["nsenter", f"--target={pid}", "--user", "--preserve-credentials", "--"]

    def start(self, name, command, *rest):
        return super().start(name, [*self._user, *command], *rest)

    def run(self, command, *rest):
        return super().run([*self._user, *command], *rest)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_gives_the_same_answers_and_keeps_off_loopback(run, program):
    own = read(run, "table1")[1].where(program=program)
    assert own.distinct("series") == ["kernel", "socket"]
    assert own.distinct("errors") == [0]
    assert len(own.distinct("digest")) == 1
    for sample in own:
        share = sample["loopback_bytes"] / sample["payload_bytes"]
        assert share > 1 if sample["series"] == "kernel" else share <= 0.01


def test_table1_holds_a_program_to_its_answers_and_to_its_worst_sample(run):
    samples = read(run, "table1")[1]

    def verdict(**change):
        spoilt = next(iter(samples.where(program="nginx", series="socket")))
        changed = Samples({**it, **change} if it is spoilt else it for it in samples)
        return next(it.verdict for it in table1.judge(changed) if it.text.startswith("nginx"))

    assert verdict() == "reproduced"
    assert "reproduced" not in {verdict(errors=1), verdict(digest=1), verdict(bypassed=98.9)}


@pytest.mark.parametrize(
    "figure", [fig9, fig10, fig12, *[fig7, fig8] * IS_ROOT], ids=lambda it: it.EXPERIMENT.id
)
def test_a_figure_has_every_series_and_leaves_the_dpu_to_hardware(run, figure):
    result, samples = read(run, figure.EXPERIMENT.id.partition("/")[2])
    assert set(samples.distinct("series")) == set(figure.SERIES)
    assert (result["fidelity"], result["failed_requests"]) == ("software", 0)
    assert all(sample[next(iter(figure.EXPERIMENT.measures))] > 0 for sample in samples)
    assert all(claim["measured"] != "not measured" for claim in result["claims"])
    verdicts = [claim["verdict"] for claim in result["claims"]]
    assert 0 < verdicts.count("needs-hardware") < len(verdicts)
    assert result["table"]["rows"]


def test_a_reserved_buffer_holds_more_memory_than_an_elastic_one(run):
    samples = read(run, "fig12")[1]
    held = {it: samples.where(series=it).mean("memory_mib").value for it in fig12.SERIES}
    assert 0 == held["kernel"] < held["elastic"] < held["16MiB"]


def test_without_root_the_mesh_is_skipped_and_the_chains_run(tmp_path):
    brief = replace(fig9.EXPERIMENT, quick={"seconds": 0.001, "warm_up": 0.001, "repeats": 2})
    experiments = [fig7.EXPERIMENT, fig8.EXPERIMENT, brief]
    runner.run(experiments, Unprivileged, tmp_path, quick=True, seed=1)
    for name in ("fig7", "fig8"):
        result = json.loads((tmp_path / "heteropod" / name / "result.json").read_text())
        assert (result["status"], result["reason"]) == (
            "skipped",
            "it needs root, for hetero-netns",
        )
    result, samples = read(tmp_path, "fig9")
    assert samples.distinct("placement") == ["dpu-dpu", "host-host"]
    assert "root" in result["missing"]["Calls between host and DPU"]


def test_a_sample_that_has_fallen_back_to_plain_tcp_is_refused(tmp_path):
    with Local(tmp_path) as target:
        broker, probe = sockets.Broker(target, "broker"), sockets.Probe(target)
        address = target.reserve_address()
        target.start("plain", probe.command("serve", address), address)
        with pytest.raises(OffpathError, match="took plain TCP"), broker.carrying():
            target.run([*broker.prefix, *probe.command("latency", address, 16, 0.001)])


def test_a_server_that_fails_in_a_namespace_is_reported_with_its_output(tmp_path):
    with Local(tmp_path) as target:
        space = Namespace(target, "space")
        space.start("server", ["sh", "-c", "echo no luck"], [8000])
        with pytest.raises(OffpathError, match="no luck"):
            space.settle()


def bench(name):
    done = offpath("bench", name, "--quick", "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_thousand_connections_hold_little_memory():
    memory, cpu = bench("connections")
    assert 0 < memory["ours"] <= memory["at_most"] == 256
    assert cpu["unit"] == "%"


@pytest.mark.full
def test_sockperf_runs_on_each_path():
    results = bench("sockperf")
    assert [it["at_least"] for it in results] == [20, 2, 0.9]
    assert all(min(it["ours"], it["peer"]) > 0 for it in results)
