"""HeteroPod's and λ-NIC's experiments, with an arm64 DPU that shares no memory with its host."""

import pytest

from harness import offpath
from paper_runs import read

pytestmark = [pytest.mark.full, pytest.mark.guests, pytest.mark.timeout(3600)]

NAMES = [
    *(f"heteropod/{it}" for it in ("fig7", "fig8", "fig9", "fig10", "fig12")),
    *(f"lambda-nic/{it}" for it in ("fig6", "fig7", "fig8", "fig9", "table2", "table3")),
]


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_on_both_and_scores_no_emulated_time(tmp_path, name):
    done = offpath("run", name, "--quick", "--target=vm", "--out", tmp_path / "run", timeout=3500)
    assert f"{name}: ok" in done.stderr, done.stderr
    result, samples = read(tmp_path / "run", name)
    assert {"host1", "dpu1"} <= set(result["machines"])
    assert (result["fidelity"], result["failed_requests"]) == ("emulated", 0)
    assert all(sample[next(iter(result["measures"]))] > 0 for sample in samples)
    scored = [it["text"] for it in result["claims"] if it["verdict"] != "needs-hardware"]
    assert all("memory" in it or "instructions" in it for it in scored)
