"""OSMOSIS's experiments. The model is deterministic, so its verdicts can be asserted."""

import pytest

from offpath.results import claims
from offpath.results.samples import Samples
from offpath.runner import catalogue
from paper_runs import read, run_quickly

NAMES = [*(f"fig{number}" for number in (3, 4, 5, 7, 8, 9, 10, 11, 12, 13)), "table1"]


def verdicts(name, rows):
    (experiment,) = catalogue.select([f"osmosis/{name}"])
    return [it.verdict for it in experiment.judge(Samples(rows)) if isinstance(it, claims.Claim)]


def test_all_eleven_are_listed():
    assert [it.id for it in catalogue.select(["osmosis"])] == [f"osmosis/{it}" for it in NAMES]


@pytest.mark.parametrize("name", NAMES)
def test_every_claim_has_a_verdict_and_every_departure_a_cause(paper_run, name):
    run = paper_run("osmosis")
    found, _ = read(run, f"osmosis/{name}")
    assert found["fidelity"] == ("software" if name == "table1" else "simulated")
    assert (run / "osmosis" / name / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert found["claims"]
    for claim in found["claims"]:
        assert claim["verdict"] in claims.MEANINGS
        assert claim["verdict"] == "reproduced" or claim["note"], claim["text"]


def test_no_claim_is_scored_twice_or_for_holding_by_construction(paper_run):
    results = [read(paper_run("osmosis"), f"osmosis/{it}")[0] for it in NAMES]
    scored = [claim for it in results for claim in it["claims"]]
    assert len({claim["text"] for claim in scored}) == len(scored)
    assert not [claim for claim in scored if "by construction" in claim["note"]]
    assert [it for result in results for it in result["checks"] if "by construction" in it["note"]]


@pytest.mark.parametrize("name", ["fig3", "fig4"])
def test_the_budget_and_the_shares_of_pus_are_the_paper_s(paper_run, name):
    found, _ = read(paper_run("osmosis"), f"osmosis/{name}")
    assert {claim["verdict"] for claim in found["claims"]} == {"reproduced"}


def test_wlbvt_splits_more_evenly_than_round_robin_and_evenly_among_many_pus(tmp_path):
    _, samples = read(run_quickly(tmp_path / "run", "osmosis/fig9"), "osmosis/fig9")
    rr, wlbvt = (next(iter(samples.where(scheduler=it))) for it in ("rr", "wlbvt"))
    assert (rr["advantage"], rr["wide_advantage"]) == pytest.approx((2, 2), rel=0.05)
    assert wlbvt["advantage"] < 1.4
    assert wlbvt["wide_advantage"] == pytest.approx(1, rel=0.1)


def test_a_quick_run_synthesises_the_paper_s_128_queues(paper_run):
    _, samples = read(paper_run("osmosis"), "osmosis/fig8")
    gates = {(it["series"], it["queues"]): it["gates"] for it in samples}
    assert 0 < gates["rr", 8] < gates["rr", 128] < gates["wrr", 128] < gates["wlbvt", 128]


@pytest.mark.parametrize(
    ("slowdowns", "verdict"),
    [
        ((15, 4, 6, 9), "reproduced"),
        # The mean of these is in the range, and none of them is.
        ((21, 3, 3, 3), "same-direction"),
        ((8, 8, 8, 1), "differs"),
    ],
)
def test_fig5_is_judged_by_the_kind_of_io_that_fits_worst(slowdowns, verdict):
    kinds = ["send", "host-write", "host-read", "l2-read"]
    rows = [
        {"size": 4096, "series": kind, "repeat": repeat, "slowdown": slowdown}
        for kind, slowdown in zip(kinds, slowdowns, strict=True)
        for repeat in range(2)
    ]
    assert verdicts("fig5", rows) == [verdict]


def test_fig9_does_not_take_a_fifth_more_pus_for_an_equal_share(paper_run):
    _, samples = read(paper_run("osmosis"), "osmosis/fig9")
    rows = [{**it, "advantage": 1.2} for it in samples]
    assert verdicts("fig9", rows)[0] == "differs"


@pytest.mark.parametrize(
    ("kept", "verdict"),
    [(0.77, "reproduced"), (0.9, "same-direction"), (0.4, "same-direction"), (1, "differs")],
)
def test_fig11_sets_the_worst_overhead_against_the_paper_s_worst(kept, verdict):
    rows = [
        {"kernel": kernel, "size": size, "series": series, "repeat": repeat}
        | {"mpps": 100 * (kept if (size, series) == (4096, "osmosis") else 1)}
        for kernel in ("aggregate", "io-write")
        for size in (64, 4096)
        for series in ("reference", "osmosis")
        for repeat in range(2)
    ]
    assert verdicts("fig11", rows) == [verdict, "differs", "differs"]


@pytest.mark.parametrize(("loss", "verdict"), [(1.03, "reproduced"), (1.7, "differs")])
def test_fig12_does_not_take_a_large_loss_for_the_paper_s_small_one(paper_run, loss, verdict):
    _, samples = read(paper_run("osmosis"), "osmosis/fig12")
    rows = [{**it, "finish_us": loss if it["setup"] == "osmosis" else 1} for it in samples]
    assert verdicts("fig12", rows)[2] == verdict


@pytest.mark.parametrize(("ns", "verdict"), [(28_576, "reproduced"), (26, "differs")])
def test_table1_scores_only_the_linux_processes_that_the_paper_has_too(ns, verdict):
    rows = [
        {"series": series, "repeat": repeat, "ns": time}
        for series, time in {"processes": ns, "threads": 211, "registers": 121}.items()
        for repeat in range(2)
    ]
    assert verdicts("table1", rows) == [verdict]
