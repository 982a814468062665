"""A quick run of the paper. The model is deterministic, so its verdicts can be asserted."""

import csv
import json

import pytest

from offpath.lab import catalogue
from offpath.results import claims

pytestmark = pytest.mark.timeout(600)

NAMES = [*(f"fig{number}" for number in (3, 4, 5, 7, 8, 9, 10, 11, 12, 13)), "table1"]


@pytest.fixture
def folder(quick_run):
    return quick_run("osmosis") / "osmosis"


def result(folder, name):
    return json.loads((folder / name / "result.json").read_text())


def test_all_eleven_are_listed():
    assert [it.id for it in catalogue.select(["osmosis"])] == [f"osmosis/{it}" for it in NAMES]


@pytest.mark.parametrize("name", NAMES)
def test_every_claim_has_a_verdict_and_every_departure_a_cause(folder, name):
    found = result(folder, name)
    assert found["status"] == "ok"
    assert found["fidelity"] == ("software" if name == "table1" else "simulated")
    assert (folder / name / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert found["claims"]
    for claim in found["claims"]:
        assert claim["verdict"] in claims.MEANINGS
        assert claim["verdict"] == "reproduced" or claim["note"], claim["text"]


@pytest.mark.parametrize("name", ["fig3", "fig4", "fig9"])
def test_the_budget_and_the_shares_of_pus_are_the_paper_s(folder, name):
    assert {claim["verdict"] for claim in result(folder, name)["claims"]} == {"reproduced"}


def test_wlbvt_splits_evenly_where_round_robin_splits_two_to_one(folder):
    rows = list(csv.DictReader((folder / "fig9/data.csv").read_text().splitlines()))

    def pus(scheduler, tenant):
        own = [it for it in rows if (it["scheduler"], it["series"]) == (scheduler, tenant)]
        held = [float(it["pus"]) for it in own if 40 < float(it["time_us"]) < 160]
        return sum(held) / len(held)

    assert [pus("rr", "victim"), pus("rr", "congestor")] == pytest.approx([8 / 3, 16 / 3], rel=0.02)
    assert [pus("wlbvt", "victim"), pus("wlbvt", "congestor")] == pytest.approx([4, 4], rel=0.01)


def test_a_quick_run_synthesises_up_to_16_queues(folder):
    rows = csv.DictReader((folder / "fig8/data.csv").read_text().splitlines())
    gates = {(it["series"], int(it["queues"])): float(it["gates"]) for it in rows}
    assert max(queues for _, queues in gates) == 16
    assert 0 < gates["rr", 8] < gates["rr", 16] < gates["wrr", 16] < gates["wlbvt", 16]
