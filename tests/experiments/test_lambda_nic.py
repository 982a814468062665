"""λ-NIC's experiments and the lambdas' benchmark measure what they say that they do."""

import itertools
import json
from collections import Counter

import pytest

from harness import offpath
from offpath import bench
from offpath.base.errors import OffpathError
from offpath.lab import Lab, lambdas
from offpath.lab.lambdas import Call
from offpath.results import claims
from offpath.results.samples import Samples
from offpath.targets import Local
from offpath_experiments.lambda_nic import (
    backends,
    contention,
    fig6,
    fig7,
    fig9,
    latency,
    table2,
    table3,
)
from offpath_experiments.lambda_nic.resources import SERIES as COSTED
from paper_runs import read, run_quickly

CONTENDING = {"series": contention.SERIES, "lambdas": [1, 3]}
ALONE = {"series": backends.SERIES, "workload": backends.WORKLOADS}
AXES = {
    "fig6": ALONE | {"percentile": latency.PERCENTILES},
    "fig7": ALONE | {"in_flight": [1, 56]},
    "fig8": CONTENDING | {"percentile": latency.PERCENTILES},
    "table2": CONTENDING,
    "table3": {"series": COSTED},
    "table4": {"series": COSTED},
}
#: One for each value that the paper states.
CLAIMS = {"fig6": 5, "fig7": 2, "fig8": 1, "table2": 3, "table3": 4, "table4": 3}


def assert_whole(run, name):
    result, samples = read(run, f"lambda-nic/{name}")
    axes = AXES[name] | {"repeat": samples.distinct("repeat")}
    points = Counter(tuple(sample[axis] for axis in axes) for sample in samples)
    assert points.keys() == set(itertools.product(*axes.values()))
    assert len(set(points.values())) == 1
    assert all(sample[it] > 0 for sample in samples for it in result["measures"])
    assert len({claim["text"] for claim in result["claims"]}) == CLAIMS[name]
    assert all(claim["measured"] != "not measured" for claim in result["claims"])
    assert result["table"]["rows"]
    assert result["fidelity"] == "software"
    assert "Lambda on DPDK" in (run / "lambda-nic" / name / "figure.svg").read_text()


@pytest.mark.parametrize("name", AXES)
def test_every_point_is_measured_drawn_and_judged(paper_run, name):
    assert_whole(paper_run("lambda-nic"), name)


@pytest.mark.lambdas
def test_each_repeat_has_a_deployment_of_its_own(tmp_path):
    run = run_quickly(tmp_path / "run", "lambda-nic/fig8", "repeats=2 seconds=0.05")
    assert_whole(run, "fig8")
    assert len(list(run.rglob("python.log"))) == 2


def test_the_container_counts_its_runtime_gateway_and_image(paper_run):
    for name, column in (("table3", "memory_mib"), ("table4", "size_mib")):
        _, samples = read(paper_run("lambda-nic"), f"lambda-nic/{name}")
        assert samples.ratio(column, "container", "python").value > 1.1


def verdicts(experiment, axes, measured):
    """Of three repeats in which `measured` gives the columns of each point."""
    points = [dict(zip(axes, it, strict=True)) for it in itertools.product(*axes.values())]
    rows = [{**it, **measured(**it), "repeat": repeat} for it in points for repeat in range(3)]
    return [it.verdict for it in experiment.judge(Samples(rows)) if isinstance(it, claims.Claim)]


@pytest.mark.parametrize(
    ("worst", "verdict"),
    [(30, "reproduced"), (5, "same-direction"), (5000, "same-direction"), (0.9, "differs")],
)
def test_a_range_is_not_reproduced_on_average(worst, verdict):
    def measured(series, workload, in_flight):
        gain = {"web": 300, "kv": worst if in_flight == 1 else 300, "grey": 10}[workload]
        return {"rps": gain if series == "lambda" else 1}

    assert verdicts(fig7, AXES["fig7"], measured) == [verdict, "reproduced"]


def test_each_latency_is_set_against_its_own_baseline_and_quantity():
    def measured(series, workload, percentile):
        short, image = {"container": (880, 5), "python": (30, 0.5)}.get(series, (1, 1))
        tail = 10 if (series, percentile) == ("python", 99) else 1
        return {"mean_us": image if workload == "grey" else short, "latency_us": tail}

    assert verdicts(fig6, AXES["fig6"], measured) == [*["reproduced"] * 3, "differs", "reproduced"]


@pytest.mark.parametrize(
    ("lambda_loss", "python_loss", "found"),
    [
        (1, 1.09, ["reproduced"] * 2),
        (1.2, 1, ["differs"] * 2),
        (0.8, 3, ["differs", "same-direction"]),
    ],
)
def test_taking_turns_is_judged_from_both_sides(lambda_loss, python_loss, found):
    def measured(series, lambdas):
        rate, loss = (70, lambda_loss) if series == "lambda" else (1, python_loss)
        return {"rps": rate * (loss if lambdas == 1 else 1)}

    assert verdicts(table2, CONTENDING, measured) == ["reproduced", *found]


def test_the_host_s_share_and_the_nic_s_memory_are_left_to_hardware():
    def as_in_the_paper(series):
        return {"cpu_us": 1} | {column: it.get(series, 1) for column, it in table3.PAPERS.items()}

    found = verdicts(table3, AXES["table3"], as_in_the_paper)
    assert found == ["needs-hardware"] * 2 + ["reproduced"] * 2


@pytest.mark.parametrize(
    ("each_pass", "verdict"), [(1, "differs"), (320, "reproduced"), (2000, "same-direction")]
)
def test_the_passes_are_one_claim_of_the_paper_s_size(each_pass, verdict):
    def measured(series):
        return {
            "instructions": 10_000 - each_pass * list(fig9.SERIES).index(series),
            "latency_us": 9,
        }

    assert verdicts(fig9, {"series": fig9.SERIES}, measured) == [verdict, "needs-hardware"]


@pytest.mark.lambdas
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
    assert [it["at_least"] for it in results] == [0.35, 10, 0.334]
    assert all(min(it["ours"], it["peer"]) > 0 for it in results)
    assert forwarding["ours"] == nginx["ours"] == many["peer"]


@pytest.mark.lambdas
def test_the_benchmark_sets_lambdas_beside_testpmd_and_nginx(monkeypatch):
    monkeypatch.setattr(bench.packets, "MANY_LAMBDAS", 20)
    assert_compared([it.as_json() for it in bench.run(["lambdas"], quick=True)])


@pytest.mark.lambdas
@pytest.mark.full
def test_a_thousand_lambdas_each_give_their_own_pages():
    done = offpath("bench", "lambdas", "--quick", "--json")
    assert done.returncode == 0, done.stderr
    assert_compared(json.loads(done.stdout))
