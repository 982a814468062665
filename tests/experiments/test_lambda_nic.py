"""λ-NIC's experiments and the lambdas' benchmark measure what they say that they do."""

import itertools
import json
from collections import Counter

import pytest

from harness import offpath
from offpath import bench
from offpath.errors import OffpathError
from offpath.lab import Lab, lambdas
from offpath.lab.lambdas import Call
from offpath.results import claims, datafile
from offpath.results.samples import Samples
from offpath.targets import Local
from offpath_experiments.lambda_nic import backends, contention, latency, table3, table4

CONTENDING = {"series": contention.SERIES, "lambdas": [1, 3]}
ALONE = {"series": backends.SERIES, "workload": backends.WORKLOADS}
AXES = {
    "fig6": ALONE | {"percentile": latency.PERCENTILES},
    "fig7": ALONE | {"in_flight": [1, 56]},
    "fig8": CONTENDING | {"percentile": latency.PERCENTILES},
    "table2": CONTENDING,
    "table3": {"series": table3.SERIES},
    "table4": {"series": table4.SERIES},
}
#: Whichever test comes first waits for the run that they share.
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(quick_run):
    return quick_run("lambda-nic")


def read(run, name):
    folder = run / "lambda-nic" / name
    result = json.loads((folder / "result.json").read_text())
    assert result["status"] == "ok", result["reason"]
    return result, Samples(datafile.read(folder / "data.csv"))


@pytest.mark.parametrize("name", AXES)
def test_every_point_is_measured_drawn_and_judged(run, name):
    result, samples = read(run, name)
    points = Counter(tuple(sample[axis] for axis in AXES[name]) for sample in samples)
    repeats = len(samples.distinct("repeat"))
    assert points == dict.fromkeys(itertools.product(*AXES[name].values()), repeats)
    assert all(sample[it] > 0 for sample in samples for it in result["measures"])
    verdicts = Counter(claim["verdict"] for claim in result["claims"])
    assert verdicts.keys() <= claims.MEANINGS.keys()
    assert verdicts.total() - verdicts["needs-hardware"] >= 3
    assert all(claim["measured"] != "not measured" for claim in result["claims"])
    assert result["table"]["rows"]
    assert result["fidelity"] == "software"
    assert "Lambda on memif" in (run / "lambda-nic" / name / "figure.svg").read_text()


def test_the_host_s_share_is_left_to_hardware(run):
    assert read(run, "table3")[0]["claims"][0]["verdict"] == "needs-hardware"


def test_the_container_counts_its_runtime_gateway_and_image(run):
    for name, column in (("table3", "memory_mib"), ("table4", "size_mib")):
        assert read(run, name)[1].ratio(column, "container", "python").value > 1.1


@pytest.mark.parametrize("series", ["python", "native"])
def test_a_baseline_computes_its_answers(tmp_path, series):
    values = {b"spaces": b"a b\r\nEND\r\n", b"empty": b"", b"long": bytes(range(256)) * 400}
    images = [lambdas.grey_call(it, seed=it) for it in (0, 1, 33, 100_000)]
    work = {"right": [*lambdas.web_calls(12), *lambdas.kv_calls(values), *images]}
    with Local(tmp_path) as target, backends.Rig(Lab(target, {}, 1, print), work) as rig:
        rig.start([series])
        with rig.turn(series) as server:
            assert server.load(target, rig.files["right"], count=500, in_flight=56).checked == 500
            for path, request in (("/kv_get", b"absent"), ("/grey", b"odd"), ("/none", b"")):
                file = lambdas.write_calls(target, "bad", [Call(0, path, request, b"")])
                with pytest.raises(OffpathError, match="the status is 40"):
                    server.load(target, file, count=1)


def assert_compared(results):
    forwarding, nginx, many = results
    assert [it["at_least"] for it in results] == [0.3, 10, 0.334]
    assert all(min(it["ours"], it["peer"]) > 0 for it in results)
    assert forwarding["ours"] == nginx["ours"] == many["peer"]


def test_the_benchmark_sets_lambdas_beside_testpmd_and_nginx(monkeypatch):
    monkeypatch.setattr(bench.packets, "MANY_LAMBDAS", 20)
    assert_compared([it.as_json() for it in bench.run(["lambdas"], quick=True)])


@pytest.mark.full
def test_a_thousand_lambdas_each_give_their_own_pages():
    done = offpath("bench", "lambdas", "--quick", "--json")
    assert done.returncode == 0, done.stderr
    assert_compared(json.loads(done.stdout))
