"""HeteroPod's experiments and hetero-socket's benchmarks measure what they say that they do."""

import itertools
import json
import os
from dataclasses import replace

import pytest

from harness import offpath
from offpath.base.errors import OffpathError
from offpath.lab import sockets
from offpath.lab.namespaces import Namespace
from offpath.results.claims import Check, Claim
from offpath.results.samples import Samples
from offpath.runner import execution
from offpath.targets import Local
from offpath_experiments.heteropod import fig7, fig8, fig9, fig10, fig11, fig12, table1
from paper_runs import read, run_quickly

IS_ROOT = os.geteuid() == 0
#: Envoy is measured only where it is installed.
PROGRAMS = [it for it in table1.PROGRAMS if it != "envoy"]
FIGURES = [fig9, fig10, fig12, *(pytest.param(it, marks=pytest.mark.root) for it in (fig7, fig8))]


@pytest.fixture
def run(paper_run):
    return paper_run("heteropod")


def invented(column, value, **axes):
    """Five repeats in which `column` is `value(point)`, give or take a few thousandths."""
    axes["repeat"] = range(5)
    points = [dict(zip(axes, it, strict=True)) for it in itertools.product(*axes.values())]
    return Samples(
        point | {column: value(point) * (1 + number % 7 / 1000)}
        for number, point in enumerate(points)
    )


def verdicts(figure, samples):
    return [it.verdict for it in figure.judge(samples) if isinstance(it, Claim)]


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


def assert_bypassed(own):
    assert own.distinct("series") == ["kernel", "socket"]
    assert own.distinct("errors") == [0]
    assert len(own.distinct("digest")) == 1
    # The best sample counts, since a program that is kept waiting has its connections returned.
    kernel, socket = (
        min(it["loopback_bytes"] / it["payload_bytes"] for it in own.where(series=series))
        for series in table1.SERIES
    )
    assert kernel > 1
    assert socket <= 0.01


def test_programs_give_the_same_answers_and_keep_off_loopback(tmp_path):
    run = run_quickly(tmp_path / "run", "heteropod/table1", "repeats=2")
    samples = read(run, "heteropod/table1")[1]
    for program in {*PROGRAMS, *samples.distinct("program")}:
        assert_bypassed(samples.where(program=program))


def test_table1_scores_only_the_programs_of_the_paper(run):
    findings = list(table1.judge(read(run, "heteropod/table1")[1]))
    scored = {it.text.split()[0] for it in findings if isinstance(it, Claim)}
    assert scored == {"Python", "Envoy", "Node.js"}
    assert [it.holds for it in findings if isinstance(it, Check)] == [True] * 4


@pytest.mark.parametrize("change", [{"errors": 1}, {"digest": 1}, {"bypassed": 98.9}], ids=str)
def test_one_bad_sample_spoils_a_program_of_table1(run, change):
    samples = read(run, "heteropod/table1")[1]

    def finding(program, change):
        spoilt = next(iter(samples.where(program=program, series="socket")))
        changed = Samples({**it, **change} if it is spoilt else it for it in samples)
        return next(it for it in table1.judge(changed) if table1.PROGRAMS[program] in it.text)

    assert finding("python3", {}).verdict == "reproduced"
    assert finding("python3", change).verdict == "differs"
    assert finding("nginx", change).holds is False


@pytest.mark.parametrize("figure", FIGURES, ids=lambda it: it.EXPERIMENT.id)
def test_a_figure_has_every_series_and_measures_every_claim(run, figure):
    result, samples = read(run, figure.EXPERIMENT.id)
    assert set(samples.distinct("series")) == set(figure.SERIES)
    assert (result["fidelity"], result["failed_requests"]) == ("software", 0)
    assert all(sample[next(iter(figure.EXPERIMENT.measures))] > 0 for sample in samples)
    assert all(claim["measured"] != "not measured" for claim in result["claims"])
    assert result["table"]["rows"]


@pytest.mark.root
def test_figure_7_offers_every_rate_to_many_ciphers_and_the_lowest_to_all(run):
    samples = read(run, "heteropod/fig7")[1]
    lowest, *higher = samples.distinct("rate")
    assert len(samples.where(rate=lowest).split("app", "series")) == 18
    assert samples.where(app="many").distinct("instances") == [4]
    assert higher
    for rate in higher:
        own = samples.where(rate=rate)
        assert (own.distinct("app"), own.distinct("series")) == (["many"], ["spread", "waypoint"])


def meshed(latency_ms, apps=(*fig7.APPS, fig7.MANY)):
    axes = {"app": apps, "rate": [50], "series": fig7.SERIES, "instances": [1]}
    return invented("latency_ms", lambda it: latency_ms.get(it["series"], 10), **axes)


@pytest.mark.parametrize(
    ("split_ms", "expected"),
    [
        (10, ["reproduced", "reproduced", "reproduced"]),
        (10.35, ["reproduced", "differs", "reproduced"]),
        (12, ["differs", "differs", "differs"]),
    ],
)
def test_figure_7_scores_what_a_split_costs_and_never_the_stand_in_dpu(split_ms, expected):
    found = verdicts(fig7, meshed({"waypoint": split_ms, "both": split_ms, "dpu": 25}))
    assert [it for it in found if it != "needs-hardware"] == expected
    assert found.count("needs-hardware") == 3


@pytest.mark.parametrize("app", fig7.APPS)
def test_figure_7_is_judged_and_drawn_for_one_application(app):
    samples = Samples({**it, "p99_ms": 20} for it in meshed({}, [app]))
    assert "reproduced" in verdicts(fig7, samples)
    assert len(fig7.plot(samples).axes) == 1


@pytest.mark.parametrize(("socket_us", "expected"), [(95, "reproduced"), (105, "differs")])
def test_figure_8_scores_the_library_and_leaves_the_dpus_cores_to_hardware(socket_us, expected):
    paper = {
        "large": {"host": 100, "dpu": 200, "netns": 100, "socket": 99},
        "small": {"host": 100, "dpu": 200, "netns": 116, "socket": socket_us},
    }
    axes = {"app": fig8.APPS, "series": fig8.SERIES}
    samples = invented("latency_us", lambda it: paper[it["app"]][it["series"]], **axes)
    assert verdicts(fig8, samples) == ["reproduced", expected, *["needs-hardware"] * 3]


@pytest.mark.parametrize(("socket_us", "expected"), [(50, "reproduced"), (1000, "differs")])
def test_figure_9_scores_the_unchanged_function_on_the_host(socket_us, expected):
    def latency(point):
        on_host = {"http": 1000, "molecule": 100, "socket": socket_us}
        return on_host.get(point["series"], 50) if point["placement"] == "host-host" else 7

    samples = invented("latency_us", latency, placement=fig9.PLACEMENTS, series=fig9.SERIES)
    assert verdicts(fig9, samples) == ["reproduced", expected]


def test_in_figure_10_leaving_http_earns_the_library_nothing():
    def latency(point):
        gain = {"assistant": 2.1, "mapreduce": 4.2}[point["app"]]
        return 1000 if point["series"] in {"http", "socket"} else 1000 / gain

    axes = {"app": fig10.APPS, "placement": fig10.PLACEMENTS, "series": fig10.SERIES}
    assert verdicts(fig10, invented("latency_us", latency, **axes)) == ["differs", "reproduced"] * 2


@pytest.mark.root
def test_in_figure_11_the_extender_never_pulls(run):
    result, samples = read(run, "heteropod/fig11")
    pulled = {it: samples.where(series=it).distinct("pulled") for it in fig11.SERIES}
    assert (pulled["cached"], pulled["uncached"], pulled["aware"]) == ([0], [1], [0])
    assert pulled["default"]
    assert len(result["claims"]) == 2


def test_figure_12_leaves_cxl_to_hardware(run):
    found = read(run, "heteropod/fig12")[0]["claims"]
    assert any("CXL" in it["text"] for it in found)
    assert all(("CXL" in it["text"]) == (it["verdict"] == "needs-hardware") for it in found)


def test_figure_12_does_not_take_a_faster_elastic_buffer_for_an_equal_one(run):
    def verdict(gbps):
        samples = Samples(
            {**it, "gbps": gbps if it["series"] == "elastic" else 10}
            for it in read(run, "heteropod/fig12")[1]
        )
        return next(it.verdict for it in fig12.judge(samples) if "as fast as" in it.text)

    assert [verdict(it) for it in (7, 10, 14)] == ["differs", "reproduced", "differs"]


def test_a_reserved_buffer_holds_more_memory_than_an_elastic_one(run):
    samples = read(run, "heteropod/fig12")[1]
    held = {it: samples.where(series=it).mean("memory_mib").value for it in fig12.SERIES}
    assert 0 == held["kernel"] < held["elastic"] < held["16MiB"]


def test_without_root_the_mesh_is_skipped_and_the_chains_run(tmp_path):
    brief = replace(fig9.EXPERIMENT, quick={"seconds": 0.001, "warm_up": 0.001, "repeats": 2})
    experiments = [fig7.EXPERIMENT, fig8.EXPERIMENT, brief]
    execution.run(experiments, Unprivileged, tmp_path, quick=True, seed=1)
    for name in ("fig7", "fig8"):
        result = json.loads((tmp_path / "heteropod" / name / "result.json").read_text())
        assert (result["status"], result["reason"]) == (
            "skipped",
            "it needs root, for hetero-netns",
        )
    result, samples = read(tmp_path, "heteropod/fig9")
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
    assert [it["at_least"] for it in results] == [30, 2, 0.9]
    assert all(min(it["ours"], it["peer"]) > 0 for it in results)
