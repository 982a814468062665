"""The model against PsPIN's RTL. `docs/osmosis.md` says how `rtl.csv` was measured."""

import csv
from pathlib import Path

import pytest
from rtl_workloads import WORKLOADS, figures

from offpath.lab import Lab, nic
from offpath.targets import Local

with Path(__file__).with_name("rtl.csv").open() as file:
    STORED = list(csv.DictReader(file))
#: Where the model is known to be further off than 10%, how far it may be.
MISSES = {"filter": 0.13, "write 64": 0.19, "compute mix": 0.31, "io mix": 0.48}


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    with Local(tmp_path_factory.mktemp("rtl")) as target:
        yield nic.Simulator(Lab(target, {}, 1, print))


@pytest.mark.parametrize("name", WORKLOADS)
def test_throughput_and_completion_times_are_the_rtl_s(simulator, name):
    workload, hardware = WORKLOADS[name]
    journeys = simulator.journeys(0, workload, hardware)
    rows = [it for it in STORED if it["workload"] == name]
    assert len(rows) == len(workload.tenants)
    limit = next((it for start, it in MISSES.items() if name.startswith(start)), 0.1)
    for row in rows:
        found = figures(journeys, int(row["tenant"]))
        stored = {column: float(row[column]) for column in found}
        assert found.pop("service") == pytest.approx(stored.pop("service"), rel=max(limit, 0.15))
        assert found == pytest.approx(stored, rel=limit), row["tenant"]
