"""Swift's experiments: what they judge, and that they judge no time without the paper's NIC."""

from types import SimpleNamespace

import pytest

from offpath.lab import Lab, verbs
from offpath.results import claims
from offpath.results.samples import Samples
from offpath.runner import catalogue
from offpath.targets.target import PROBE
from paper_runs import read

TIMED = [f"fig{number}" for number in (2, 6, 7, 8, 9, 10)]
REPEATS = range(3)


def verdicts(name, rows):
    (experiment,) = catalogue.select([f"swift/{name}"])
    return [it.verdict for it in experiment.judge(Samples(rows)) if isinstance(it, claims.Claim)]


@pytest.mark.parametrize("name", TIMED)
def test_no_time_is_judged_under_emulation(paper_run, name):
    run = paper_run("swift")
    found, _ = read(run, f"swift/{name}")
    assert (found["fidelity"], len(found["claims"]) >= 3) == ("emulated", True)
    assert {claim["verdict"] for claim in found["claims"]} == {"needs-hardware"}
    assert {check["holds"] for check in found["checks"]} <= {None}
    assert (run / "swift" / name / "figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", TIMED)
def test_only_hardware_gets_a_verdict(paper_run, name):
    _, samples = read(paper_run("swift"), f"swift/{name}")
    software, hardware = (
        verdicts(name, [{**row, "fidelity": it} for row in samples])
        for it in ("software", "hardware")
    )
    assert set(software) == {"needs-hardware"}
    assert "needs-hardware" not in hardware


@pytest.mark.parametrize(
    ("driver", "fidelity"), [("mlx5_core", "hardware"), ("bnxt_en", "software")]
)
def test_another_maker_s_nic_only_stands_in_for_mlx5(driver, fidelity):
    def run(command, **_):
        """The NIC on the fabric is the machine's second."""
        if command == PROBE:
            return '{"verbs": null, "rdma_device": "second"}'
        assert command[-1] == "/sys/class/infiniband/second/device/driver"
        return f"../../../bus/pci/drivers/{driver}\n"

    target = SimpleNamespace(fidelity="hardware", run=run)
    assert verbs.mlx5_fidelity(target) == fidelity


@pytest.mark.parametrize(
    ("slow", "verdict"), [("ibv_open_device", "reproduced"), ("ibv_get_device_list", "differs")]
)
def test_fig2_does_not_count_listing_devices_as_opening_one(slow, verdict):
    rows = [
        {"verb": verb, "series": series, "repeat": repeat, "fidelity": "hardware"}
        | {"time_us": share * (22_900 if verb == slow else 3600)}
        for verb in ("ibv_get_device_list", "ibv_open_device")
        for series, share in {"user": 0.88, "kernel": 0.12}.items()
        for repeat in REPEATS
    ]
    assert verdicts("fig2", rows) == [verdict, "reproduced", "reproduced"]


@pytest.mark.parametrize(
    ("gain", "scaling", "expected"),
    [
        (11, 0, ["reproduced"] * 3),
        (2, 1, ["same-direction", "same-direction", "differs"]),
    ],
)
def test_fig6_judges_the_cache_s_gain_and_that_of_more_cpus(gain, scaling, expected):
    rows = [
        {"verb": verb, "series": series, "cpus": cpus, "repeat": repeat, "fidelity": "hardware"}
        | {"time_us": time / cpus**scaling}
        for verb in ("critical path", "ibv_open_device")
        for series, time in {"stock": gain, "cached": 1}.items()
        for cpus in (1, 2)
        for repeat in REPEATS
    ]
    assert verdicts("fig6", rows) == expected


@pytest.mark.parametrize(("swift", "verdict"), [(1.065, "reproduced"), (1.2, "differs")])
def test_fig7_holds_swift_to_the_paper_s_margin_in_the_starts_that_were_run(swift, verdict):
    rows = [
        {"start": "fork", "series": series, "repeat": repeat, "fidelity": "hardware"}
        | {"start_ms": time, "relayed": 0}
        for series, time in {"none": 1, "stock": 25, "swift": swift, "shared": 1.01}.items()
        for repeat in REPEATS
    ]
    assert verdicts("fig7", rows) == [verdict, "reproduced"]


@pytest.mark.parametrize(("gain", "verdict"), [(1.38, "reproduced"), (0.9, "differs")])
def test_fig8_judges_the_paper_s_gains_on_hardware(gain, verdict):
    rows = [
        {"series": series, "mode": mode, "repeat": repeat, "fidelity": "hardware"}
        | {"rps": speed, "latency_us": 1 / speed}
        for repeat in REPEATS
        for mode in ("sync", "async")
        for series, speed in {"direct": gain + repeat / 1000, "shared": 1}.items()
    ]
    assert verdicts("fig8", rows)[:3] == [verdict] * 3


@pytest.mark.parametrize(
    ("verified", "verdict"),
    [({"a": 3, "b": 3}, "reproduced"), ({"a": 3, "b": 2}, "differs"), ({"a": 3}, "inconclusive")],
)
def test_table1_takes_every_operation_on_two_kernels(verified, verdict):
    rows = [
        {"kernel": kernel, "series": series, "repeat": 0, "verified": count, "relayed": 0}
        for kernel, count in verified.items()
        for series in ("swift-fork", "stock-fork")
    ]
    assert verdicts("table1", rows) == [verdict]


def test_swift_works_on_both_kernels(paper_run):
    found, _ = read(paper_run("swift"), "swift/table1")
    assert [claim["verdict"] for claim in found["claims"]] == ["reproduced"]


@pytest.mark.guests
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("name", "column"), [("fig2", "time_us"), ("fig8", "rps")])
def test_each_repeat_is_measured_on_soft_roce(rdma_guests, name, column):
    (experiment,) = catalogue.select([f"swift/{name}"])
    brief = {"rounds": 1, "threads": [1], "seconds": 0.02, "repeats": 2}
    lab = Lab(rdma_guests, {**experiment.parameters, "emulated": brief}, 1, lambda *_: None)
    samples = Samples(experiment.measure(lab))
    assert (samples.distinct("repeat"), samples.distinct(column)[0] > 0) == ([0, 1], True)
    assert set(verdicts(name, samples)) == {"needs-hardware"}
