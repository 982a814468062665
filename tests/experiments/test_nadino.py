"""NADINO's experiments: what a run of them holds, and how they judge samples that are made up."""

import itertools
import json
import os
import re
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from offpath import apps
from offpath.lab import Lab, fstack
from offpath.results import claims
from offpath.results.samples import Samples
from offpath.runner import execution
from offpath.targets import Local
from offpath_experiments.nadino import (
    bluefield,
    boutique,
    fig6,
    fig9,
    fig11,
    fig12,
    fig13,
    fig14,
    fig15,
    fig16,
    fig17,
    ingress,
    table2,
)
from paper_runs import read, run_quickly

IS_ROOT = os.geteuid() == 0
NADINO = ["fig6", "fig9", "fig11", "fig12", "fig13", "fig14", "fig15", "fig16", "fig17", "table2"]
#: All their claims are about a device.
ON_STAND_INS = {"fig9", "fig11", "fig12"}


@pytest.fixture
def run(paper_run):
    return paper_run("nadino")


def assert_swept(run, name, **axes):
    """Every combination of `axes` was sampled once in each repeat, and nothing else was."""
    parameters = json.loads((run / "manifest.json").read_text())["parameters"][f"nadino/{name}"]
    axes = {key: parameters[key] if it is None else it for key, it in axes.items()}
    samples = read(run, f"nadino/{name}")[1]
    points = Counter(tuple(sample[key] for key in ["repeat", *axes]) for sample in samples)
    assert points == Counter(itertools.product(range(parameters["repeats"]), *axes.values()))


def has_fstack(result):
    return not any("F-Stack" in series for series in result["missing"])


def sk_msg(result):
    return set() if any("SK_MSG" in series for series in result["missing"]) else {"sk-msg"}


def test_a_quick_run_of_nadino_fills_the_run_directory(run):
    manifest = json.loads((run / "manifest.json").read_text())
    assert (manifest["target"], manifest["seed"]) == ("local", 1)
    assert {"Cargo.lock", "flake.lock"} <= set(manifest["lock_hashes"])

    for name in NADINO:
        folder, (result, samples) = run / "nadino" / name, read(run, f"nadino/{name}")
        assert (result["id"], result["fidelity"]) == (f"nadino/{name}", "software")
        assert (result["samples"], result["failed_requests"]) == (len(samples), 0)
        verdicts = {claim["verdict"] for claim in result["claims"]}
        assert verdicts <= set(claims.MEANINGS)
        assert (verdicts == {"needs-hardware"}) == (name in ON_STAND_INS)
        assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
        assert "<svg" in (folder / "figure.svg").read_text()

    report = (run / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'src="([^"]*)', report))
    assert report.count("<img") == len(NADINO)


def test_no_claim_is_counted_twice(run):
    texts = [it["text"] for name in NADINO for it in read(run, f"nadino/{name}")[0]["claims"]]
    assert len(set(texts)) == len(texts)
    assert max(map(len, texts)) <= 90


@pytest.mark.parametrize(("name", "module"), [("fig16", fig16), ("table2", table2)])
def test_boutique_is_measured_on_every_data_plane_and_behind_each_ingress(run, name, module):
    result, samples = read(run, f"nadino/{name}")
    planes = {"engine", "spright", "fuyao"}
    series = planes | {f"{it}-k" for it in planes} | {"nightcore", "http"} | sk_msg(result)
    if has_fstack(result):
        series |= {f"{it}-f" for it in planes} | {"gateway-f"}
    assert_swept(run, name, series=series, chain=["home", "cart", "product"], clients=None)
    assert all(sample["cpu_data_plane"] > 0 for sample in samples)
    assert "FUYAO-style" in (run / "nadino" / name / "figure.svg").read_text()

    # What a user would get who cannot load eBPF, on a TCP fabric.
    absent = ("sk-msg", "spright", "fuyao")
    fewer = Samples(it for it in samples if not it["series"].startswith(absent))
    assert [it.text for it in scored(module, fewer)] == [it["text"] for it in result["claims"]]
    assert "SK_MSG" not in str(module.tabulate(fewer))


def test_fig13_measures_each_ingress_or_says_why_not(run):
    result, _ = read(run, "nadino/fig13")
    series = {"gateway", "k-ingress", "nginx-only"}
    series |= {"gateway-f", "f-ingress"} if has_fstack(result) else set()
    assert_swept(run, "fig13", series=series, clients=None)
    measured = [claim["measured"] != "not measured" for claim in result["claims"]]
    assert measured == [True, has_fstack(result)]


def test_fig14_follows_each_ingress_as_clients_come_and_go(run):
    result, samples = read(run, "nadino/fig14")
    on_fstack = {"gateway-f", "f-ingress"} if has_fstack(result) else set()
    assert set(samples.distinct("series")) == {"gateway", "k-ingress"} | on_fstack
    for series in ("gateway", "k-ingress"):
        own = samples.where(series=series)
        busy, idle = own.where(clients=2), own.where(clients=0)
        assert busy.mean("rps").value > 2 * idle.mean("rps").value
        assert busy.mean("cpu").value > idle.mean("cpu").value
    assert samples.where(series="k-ingress").distinct("workers") == [4]
    assert samples.where(series="gateway", clients=2).mean("useful").value > 0


def test_fig9_is_measured_on_every_channel(run):
    result, _ = read(run, "nadino/fig9")
    assert_swept(run, "fig9", series={"tcp", "event", "polled"} | sk_msg(result), functions=None)
    assert "BlueField" in result["missing"]["Comch-E, Comch-P"]


def test_each_repeat_of_a_live_run_is_a_deployment_of_its_own(tmp_path):
    run = run_quickly(tmp_path / "run", "nadino/fig13", "clients=1,4 seconds=0.1 repeats=2")
    result, samples = read(run, "nadino/fig13")
    assert result["failed_requests"] == 0
    assert all(sample["rps"] > 0 for sample in samples)
    assert len(list((run / "nadino/fig13/logs").glob("*/gateway.log"))) == 2
    if reason := apps.ask("probe")["fstack"]:
        assert result["missing"] == {"F-Ingress-style, Offpath gateway on F-Stack": f"{reason}."}


def test_without_the_privilege_sk_msg_is_reported_as_missing(tmp_path):
    class Unprivileged(Local):
        def run(self, command, *arguments, **options):
            drop = ["setpriv", "--bounding-set=-bpf,-net_admin,-sys_admin"] if IS_ROOT else []
            is_probe = command[-1] == "probe"
            return super().run([*drop, *command] if is_probe else command, *arguments, **options)

    brief = replace(fig9.EXPERIMENT, quick={"functions": [1, 2], "seconds": 0.02, "repeats": 2})
    report, succeeded = execution.run([brief], Unprivileged, tmp_path, quick=True, seed=1)
    assert succeeded
    assert read(tmp_path, "nadino/fig9")[1].distinct("series") == ["event", "polled", "tcp"]
    assert re.search(r"<b>SK_MSG</b>: [^<]*CAP_BPF", report.read_text())


def test_series_that_are_compared_differ_in_one_thing(tmp_path):
    manifests = {}

    class Recording(Local):
        def deploy(self, name, manifest, listen=None):
            manifests[name] = manifest
            return super().deploy(name, manifest, listen)

    def changes(one, other):
        one, other = manifests[one], manifests[other]
        return {
            f"{table}.{key}"
            for table in ("network", "gateway", "functions", "tenants")
            for key in one[table]
            if one[table][key] != other[table][key]
        }

    with Recording(tmp_path) as target, fstack.Rig(target) as rig:
        lab = Lab(target, {}, 1, print)
        services = boutique.deploy(lab, rig)
        ingress.deploy(lab, rig)
    assert not any("proxy" in services[it].pids for it in boutique.PLANES if it in services)
    assert ("sk-msg" in services) == IS_ROOT
    assert changes("engine", "spright") == {"network.fabric"}
    assert changes("engine", "fuyao") == {"network.transfer"}
    assert changes("engine-origin", "spright-origin") == {"network.fabric"}
    assert changes("engine", "engine-origin") == {"gateway.node"}
    assert changes("gateway", "server") == {"gateway.node"}


def made_up(rates, fidelity="software", **axes):
    """Three repeats of a closed loop in which each series has its rate at every point."""
    return Samples(
        {
            **dict(zip(axes, point, strict=True)),
            **dict.fromkeys(["rps", "rate"], rate),
            **dict.fromkeys(["latency_ms", "latency_us", "rtt_us"], 1 / rate),
            **{"series": series, "repeat": repeat, "fidelity": fidelity, "cpu_data_plane": 100},
        }
        for series, rate in rates.items()
        for point in itertools.product(*axes.values())
        for repeat in range(3)
    )


def scored(module, samples):
    return [it for it in module.judge(samples) if isinstance(it, claims.Claim)]


def verdicts(module, samples, words=""):
    return [it.verdict for it in scored(module, samples) if words in it.text]


def finding(module, samples, words):
    [found] = [it for it in module.judge(samples) if words in it.text]
    return found


def shops(fidelity="software", **rates):
    planes = dict.fromkeys(["engine", "spright", "fuyao", "nightcore"], 10)
    proxied = dict.fromkeys(["engine-k", "spright-k", "fuyao-k", "http"], 6)
    rates = planes | proxied | {name.replace("_", "-"): it for name, it in rates.items()}
    return made_up(rates, fidelity, chain=boutique.CHAINS, clients=[20, 60, 80])


def test_a_gain_from_the_ingress_is_shown_as_such_and_not_credited_to_the_data_plane():
    assert verdicts(table2, shops(), "takes longer") == ["differs"] * 4
    assert "1.67×" in finding(table2, shops(), "SPRIGHT-style takes").note
    for module in (fig16, table2):
        assert finding(module, shops(), "The ingress's step").measured == "1.67×"
    assert verdicts(table2, shops(spright=6), "SPRIGHT-style") == ["reproduced"]


def test_on_fstack_the_note_compares_the_whole_paths_as_the_paper_does():
    samples = shops(gateway_f=8, engine_f=4, spright_f=2, fuyao_f=2)
    assert "F-Stack nginx in front of the baseline alone it is 4.00×" in (
        finding(fig16, samples, "more than SPRIGHT-style").note
    )
    assert finding(fig16, samples, "both on F-Stack").measured == "2.00×"


@pytest.mark.parametrize("samples", [shops(engine=30), shops(engine_dpu=30)])
def test_the_papers_figures_for_the_dpu_are_not_judged_by_a_stand_in(samples):
    assert verdicts(fig16, samples, "on the DPU") == ["needs-hardware"] * 4
    assert "3.00×" in finding(fig16, samples, "more than SPRIGHT-style").note


@pytest.mark.parametrize(("rate", "verdict"), [(15, "reproduced"), (10, "differs"), (9, "differs")])
def test_only_a_faster_dpu_passes_and_only_once(rate, verdict):
    samples = shops("hardware", engine_dpu=rate)
    assert verdicts(fig16, samples, "than on the host") == [verdict]
    assert not verdicts(table2, samples, "DPU")
    assert finding(table2, samples, "DPU").holds == (verdict == "reproduced")


@pytest.mark.parametrize(
    ("has_dpu", "fabric", "fidelity"),
    [(True, "doca", "hardware"), (True, "verbs", "software"), (False, "verbs", "software")],
)
def test_real_rnics_do_not_make_a_bluefield(has_dpu, fabric, fidelity):
    target = SimpleNamespace(fidelity="hardware", has_dpu=has_dpu, fabric=fabric)
    assert bluefield.fidelity(target) == fidelity


@pytest.mark.parametrize(
    ("module", "rates", "on_hardware"),
    [
        (fig11, {"off-path": 13, "on-path": 10}, ["reproduced", "reproduced", "differs"]),
        (
            fig12,
            {"send": 22, "write-copy": 17, "write-copy-cold": 15, "write-lock": 10},
            ["reproduced"] * 6,
        ),
    ],
)
def test_dma_engines_and_rnics_are_judged_only_on_hardware(module, rates, on_hardware):
    def judged(fidelity):
        return scored(module, made_up(rates, fidelity, size=[1024, 4096], in_flight=[1, 64]))

    assert [it.verdict for it in judged("hardware")] == on_hardware
    for stand_in, real in zip(judged("software"), judged("hardware"), strict=True):
        assert (stand_in.verdict, real.measured in stand_in.note) == ("needs-hardware", True)


def test_comch_is_judged_only_by_comch():
    rings = {"tcp": 1, "event": 3, "polled": 8}
    assert verdicts(fig9, made_up(rings, functions=[1, 6, 8])) == ["needs-hardware"] * 3
    comch = made_up(rings | {"tcp-dpu": 1, "comch-event": 1, "comch-poll": 8}, functions=[1, 6, 8])
    assert verdicts(fig9, comch, "round trip") == ["reproduced", "differs"]
    for factor, verdict in [(0.5, "reproduced"), (1.2, "differs")]:
        crowded = Samples(
            {**it, "rate": it["rate"] * factor} if it["functions"] == 8 else it for it in comch
        )
        assert verdicts(fig9, crowded, "overloads") == [verdict]


@pytest.mark.parametrize(("rate", "verdict"), [(9, "reproduced"), (2, "differs")])
def test_the_engines_must_stay_close_to_native(rate, verdict):
    samples = made_up({"engine": rate, "host": 10, "dpu": 10}, size=[64], in_flight=[1, 64])
    assert verdicts(fig6, samples) == [verdict, "needs-hardware"]


def test_no_time_is_judged_under_emulation():
    echoes = made_up({"engine": 1, "host": 1}, "emulated", size=[64], in_flight=[1, 64])
    ingresses = made_up(dict.fromkeys(ingress.SERIES, 1), "emulated", clients=[1, 16])
    shop = shops("emulated")
    for module, samples in [(fig6, echoes), (fig13, ingresses), (fig16, shop), (table2, shop)]:
        assert set(verdicts(module, samples)) == {"needs-hardware"}


@pytest.mark.parametrize(
    ("workers", "useful", "verdict"),
    [
        ([1, 2, 1], 70, "reproduced"),
        ([1, 2, 2], 70, "differs"),
        ([1, 1, 1], 70, "differs"),
        ([1, 1, 1], 50, "inconclusive"),
    ],
)
def test_workers_must_come_and_go_where_the_load_asks_for_them(workers, useful, verdict):
    samples = Samples(
        {**it, "workers": workers[it["second"]], "useful": useful, "clients": 1, "cpu": 100}
        for it in made_up({"gateway": 2, "k-ingress": 1}, second=range(3))
    )
    assert verdicts(fig14, samples, "follow the load") == [verdict]


def timeline(tenants, share, **axes):
    """One link of a steady rate, which the tenants that are present divide by `share`."""
    rows = []
    for row in made_up(dict.fromkeys(tenants, 1), second=range(0, 330, 5), **axes):
        shares = {name: share(it) for name, it in tenants.items() if it.demand(row["second"])}
        rows.append({**row, "rps": shares.get(row["series"], 0) / (sum(shares.values()) or 1)})
    return Samples(rows)


def test_shares_must_follow_the_weights_and_not_the_load():
    weighted = timeline(fig15.TENANTS, lambda it: it.weight, scheduler=fig15.SCHEDULERS)
    assert verdicts(fig15, weighted) == ["reproduced", "reproduced", "differs"]
    by_load = timeline(fig15.TENANTS, lambda it: max(it.pattern), scheduler=fig15.SCHEDULERS)
    assert verdicts(fig15, by_load) == ["differs", "same-direction", "reproduced"]

    assert verdicts(fig17, timeline(fig17.TENANTS, lambda it: it.weight)) == ["reproduced"] * 2
    by_load = timeline(fig17.TENANTS, lambda it: max(it.pattern))
    assert verdicts(fig17, by_load, "equal shares") == ["differs"]
