import csv
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from harness import eventually, is_running
from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.lab import Experiment, Lab, catalogue, runner, wrk
from offpath.results import claims, datafile, plots
from offpath.results.samples import Samples
from offpath.targets import Local

IS_ROOT = os.geteuid() == 0
SK_MSG = {"sk-msg"} if IS_ROOT else set()
NADINO = ["fig6", "fig9", "fig11", "fig12", "fig13", "fig14", "fig15", "fig16", "fig17", "table2"]
#: Whichever test comes first waits for the run that they share.
takes_the_run = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(quick_run):
    return quick_run("nadino")


def read(run, name):
    folder = run / "nadino" / name
    result = json.loads((folder / "result.json").read_text())
    return result, Samples(datafile.read(folder / "data.csv"))


def assert_swept(run, name, **axes):
    """Every combination of `axes` was sampled once in each repeat, and nothing else was."""
    parameters = json.loads((run / "manifest.json").read_text())["parameters"][f"nadino/{name}"]
    axes = {key: parameters[key] if it is None else it for key, it in axes.items()}
    points = Counter(tuple(sample[key] for key in axes) for sample in read(run, name)[1])
    assert points == dict.fromkeys(itertools.product(*axes.values()), parameters["repeats"])


@takes_the_run
def test_a_quick_run_of_nadino_fills_the_run_directory(run):
    manifest = json.loads((run / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["target"], manifest["seed"]) == (1, "local", 1)
    assert {"Cargo.lock", "flake.lock"} <= set(manifest["lock_hashes"])

    for name in NADINO:
        folder, (result, samples) = run / "nadino" / name, read(run, name)
        assert result["id"] == f"nadino/{name}"
        assert (result["status"], result["fidelity"]) == ("ok", "software")
        assert (result["samples"], result["failed_requests"]) == (len(samples), 0)
        verdicts = {claim["verdict"] for claim in result["claims"]}
        assert verdicts <= set(claims.MEANINGS)
        assert verdicts - {"needs-hardware"}
        assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
        assert "<svg" in (folder / "figure.svg").read_text()
        assert any((folder / "logs").iterdir())

    report = (run / "report.html").read_text()
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', report)
    )
    assert report.count("<img") == len(NADINO)


@takes_the_run
@pytest.mark.parametrize("name", ["fig16", "table2"])
def test_boutique_is_measured_on_every_data_plane(run, name):
    series = {"engine", "spright", "nightcore", "http", "fuyao", "fuyao-k"} | SK_MSG
    if not any("F-Stack" in missing for missing in read(run, name)[0]["missing"]):
        series |= {"engine-f", "spright-f", "fuyao-f"}
    assert_swept(run, name, series=series, chain=["home", "cart", "product"], clients=None)
    result, samples = read(run, name)
    assert all(sample["cpu_data_plane"] > 0 for sample in samples)
    assert sum("×" in claim["measured"] for claim in result["claims"]) >= 5
    assert "FUYAO-style" in (run / "nadino" / name / "figure.svg").read_text()

    # What a user who cannot load eBPF would get.
    [experiment] = catalogue.select([f"nadino/{name}"])
    fewer = Samples(sample for sample in samples if sample["series"] != "sk-msg")
    assert len(list(experiment.judge(fewer))) == len(result["claims"])
    assert "SK_MSG" not in str(experiment.tabulate(fewer))


@takes_the_run
def test_fig13_measures_each_ingress_or_says_why_not(run):
    result, _ = read(run, "fig13")
    on_fstack = set() if result["missing"] else {"gateway-f", "f-ingress"}
    assert_swept(run, "fig13", series={"gateway", "k-ingress"} | on_fstack, clients=None)
    if reason := apps.ask("probe")["fstack"]:
        assert result["missing"] == {"F-Ingress, Offpath gateway on F-Stack": f"{reason}."}
        assert f"{reason}." in read(run, "fig16")[0]["missing"].values()
    measured = [claim["measured"] != "not measured" for claim in result["claims"]]
    assert measured == [True, True, bool(on_fstack), bool(on_fstack)]


@takes_the_run
def test_fig14_follows_each_ingress_as_clients_come_and_go(run):
    result, samples = read(run, "fig14")
    on_fstack = {"gateway-f", "f-ingress"} if not result["missing"] else set()
    assert set(samples.distinct("series")) == {"gateway", "k-ingress"} | on_fstack
    assert all("F-Stack" in reason for reason in result["missing"].values())
    for series in ("gateway", "k-ingress"):
        own = samples.where(series=series)
        busy, idle = own.where(clients=2), own.where(clients=0)
        assert busy.mean("rps").value > 2 * idle.mean("rps").value
        assert busy.mean("cpu").value > idle.mean("cpu").value
    assert samples.where(series="k-ingress").distinct("workers") == [4]
    assert samples.where(series="gateway", clients=2).mean("useful").value > 0


@takes_the_run
def test_fig9_is_measured_on_every_channel(run):
    assert_swept(run, "fig9", series={"tcp", "event", "polled"} | SK_MSG, functions=None)
    result, _ = read(run, "fig9")
    assert ("SK_MSG" in result["missing"]) != IS_ROOT
    assert "BlueField" in result["missing"]["Comch-E, Comch-P"]


def test_without_the_privilege_sk_msg_is_reported_as_missing(tmp_path):
    class Unprivileged(Local):
        def run(self, command, *arguments, **options):
            drop = ["setpriv", "--bounding-set=-bpf,-net_admin,-sys_admin"] if IS_ROOT else []
            is_probe = command[-1] == "probe"
            return super().run([*drop, *command] if is_probe else command, *arguments, **options)

    [fig9] = catalogue.select(["nadino/fig9"])
    brief = replace(fig9, quick={"functions": [1, 2], "seconds": 0.02, "repeats": 2})
    report, succeeded = runner.run([brief], Unprivileged, tmp_path, quick=True, seed=1)
    assert succeeded
    assert read(tmp_path, "fig9")[1].distinct("series") == ["event", "polled", "tcp"]
    assert re.search(r"<b>SK_MSG</b>: [^<]*CAP_BPF", report.read_text())
