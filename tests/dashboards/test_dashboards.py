"""Every query of every panel, against a real Prometheus that has taken apps and runs."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import toys
from harness import ROOT, eventually, offpath
from offpath import installation
from offpath.apps import check
from offpath.dashboard import provisioning, variables
from offpath.lab import load
from offpath.results import claims, datafile
from offpath.results.samples import jain
from offpath.runner import catalogue
from offpath.runner.live.stream import label_of
from offpath.targets import Local
from offpath.targets import relay as guests
from viewer import BUILT_IN, Dashboard, View, assert_filled_and_sensitive_to_names, get

EXPERIMENTS = catalogue.select(["all"])
BOARDS = provisioning.dashboards(EXPERIMENTS)
PAPERS = [name.removeprefix("paper-") for name in BOARDS if name.startswith("paper-")]
FOR_APPS = ["overview", "data-plane", "tenants", "functions"]
APPS = {"shares", "broken", "guarded", "together"}
WEIGHTS = {"heavy": 3, "light": 1}
BUSY_S = 6
TRICKY = "=\"a\" 'b' \\n <script>(.*|é `c` $run [[run]]"
#: A function that fails every other request.
FLAKY = """\
import itertools
from offpath.function import Function, Response
statuses = itertools.cycle([200, 500])
Function().serve(lambda request: Response("", status=next(statuses)))
"""
LOADED = f"""\
import sys
from offpath.lab import Experiment, wrk
from offpath.results import claims, plots

def measure(lab):
    flaky = {{"command": [sys.executable, "-c", {FLAKY!r}]}}
    app = {{"functions": {{"flaky": flaky}}, "routes": [{{"path": "/", "function": "flaky"}}]}}
    service = lab.target.deploy("flaky", app)
    for point in lab.sweep(clients=[2, 10], kind=[{TRICKY!r}, "plain"], series=[{TRICKY!r}]):
        yield point | wrk.load(lab.target, service, "/", point["clients"], 0.6)

EXPERIMENT = Experiment(
    id="mine/flaky", title="", source="", method="",
    parameters={{"clients": [2, 10], "repeats": 2}}, quick={{}},
    axes={{"clients": "Clients", "kind": "Kind"}},
    measures={{"rps": "Requests a second", "p99_ms": "Tail (ms)"}},
    measure=measure,
    judge=lambda samples: [claims.needs_hardware({TRICKY!r}, "2×", "a DPU")],
    plot=lambda samples: plots.line_grid(
        samples, x=("clients", ""), rows={{"rps": ""}}, columns=("kind", {{"plain": ""}}),
        series={{{TRICKY!r}: "flaky"}},
    ),
)
"""


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with Dashboard(tmp_path_factory.mktemp("dashboard")) as dashboard:
        yield dashboard


def await_scrape(dashboard):
    """Samples wait in the inbox until then. Prometheus makes its first some seconds late."""
    scraped = f'timestamp(up{{job="offpath-inbox"}}) > {time.time()}'
    eventually(lambda: dashboard.prometheus.now(scraped), 30)


def run_beside(dashboard, *arguments):
    done = offpath("run", *arguments, env=Dashboard.environment(dashboard.folder))
    assert done.returncode == 0, done.stderr
    await_scrape(dashboard)


@pytest.fixture(scope="module")
def live_run(dashboard, tmp_path_factory):
    """Of a user's experiment whose requests fail half the time, with tricky names throughout."""
    folder = tmp_path_factory.mktemp("live")
    (folder / "flaky.py").write_text(LOADED)
    run_beside(dashboard, folder / "flaky.py", "--out", folder / TRICKY)
    return folder


@pytest.fixture(scope="module")
def apps(dashboard, stage, tmp_path_factory):
    """Weighted tenants, routes that fail or are guarded, and lambdas, busy until scraped."""
    with pytest.MonkeyPatch.context() as patch, Local(tmp_path_factory.mktemp("apps")) as target:
        patch.setenv("OFFPATH_DASHBOARD_DIR", str(dashboard.folder / "rendezvous"))
        tenants = {name: load.Tenant(4096, 8, weight) for name, weight in WEIGHTS.items()}
        clients = load.through_engines(target, "shares", tenants)
        broken = target.deploy(
            "broken",
            {
                "gateway": {"trace": 1},
                "functions": {"flaky": {"command": [sys.executable, "-c", FLAKY]}},
                "routes": [{"path": "/", "function": "flaky"}],
            },
        )
        target.deploy(
            "guarded",
            {
                "gateway": {"tls": stage.tls()},
                "functions": {"echo": {"command": ["offpath-echo"]}},
                "routes": [{"path": "/", "function": "echo", "rate_limit": {"requests": 1}}],
            },
        )
        together = target.deploy("together", check(installation.example("together")))
        eventually(lambda: len(dashboard.prometheus.now("up == 1")) >= len(APPS), 60)

        loads = {"heavy": 1, "light": 8}
        start = clients.start({it: load.Workload(4096, [(BUSY_S, loads[it])]) for it in WEIGHTS})
        while time.monotonic() < start + BUSY_S:
            target.fetch(f"{broken.url}/")
            target.fetch(f"{together.url}/order?tea=1")
            target.fetch(f"{together.url}/summary", form="1 2 3")
            time.sleep(0.05)
        eventually(lambda: dashboard.prometheus.now("rate(offpath_hop_seconds_total[30s]) > 0"))
        # Panels that show the present are then asked about this instant.
        yield dashboard.prometheus.at(time.time())


@pytest.mark.lambdas
@pytest.mark.parametrize("name", FOR_APPS)
def test_every_panel_shows_a_running_app_and_would_miss_a_renamed_metric(apps, name):
    assert_filled_and_sensitive_to_names(apps, BOARDS[name])


def test_a_rate_spans_two_scrapes_of_a_guest():
    assert BUILT_IN["$__rate_interval"] > 2 * guests.INTERVAL_S


@pytest.mark.lambdas
def test_shares_stand_beside_weights_with_jain_s_index(apps):
    view = View(apps, BOARDS["tenants"], app="shares")

    def on_the_link(found):
        link = {"node": "worker1", "peer": "worker2"}.items()
        return {labels.get("tenant"): value for labels, value in found if link <= labels.items()}

    weights, due, shares = (on_the_link(view.shown("Shares and weights", it)) for it in range(3))
    assert (weights, due) == (WEIGHTS, {"heavy": 0.75, "light": 0.25})
    # The link has room to spare, so the tenant with more in flight gets more.
    assert shares["light"] > shares["heavy"]
    assert sum(shares.values()) == pytest.approx(1)
    index = on_the_link(apps.now(view.expand(view.panel("Jain")["targets"][0]["expr"])))
    assert index[None] == pytest.approx(jain([shares[it] / WEIGHTS[it] for it in WEIGHTS]))


@pytest.mark.lambdas
def test_promtool_accepts_the_metrics_and_the_manual_names_them_all(apps, live_run):
    targets = [it for it in apps.ask("targets")["activeTargets"] if it["labels"].get("app") in APPS]
    assert {it["labels"]["app"] for it in targets if it["health"] == "up"} == APPS
    for target in targets:
        text = get(target["scrapeUrl"].removesuffix("/metrics"), "/metrics").body
        command = [installation.which("promtool"), "check", "metrics"]
        done = subprocess.run(command, input=text, capture_output=True)
        assert done.returncode == 0, done.stderr

    names = [it for it in apps.ask("label/__name__/values") if it.startswith("offpath_")]
    manual = (ROOT / "docs/dashboards.md").read_text()
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in names}
    assert families == set(re.findall(r"`(offpath_\w+)`", manual))


def test_every_panel_shows_a_live_run_and_would_miss_a_renamed_metric(dashboard, live_run):
    assert_filled_and_sensitive_to_names(dashboard.prometheus, BOARDS["live"], run=TRICKY)


def test_failed_requests_are_shown(dashboard, live_run):
    samples = datafile.read(live_run / TRICKY / "mine/flaky/data.csv")
    [(_, failed)] = View(dashboard.prometheus, BOARDS["live"], run=TRICKY).shown("Failed requests")
    assert failed == sum(sample["errors"] for sample in samples) > 0


def test_a_figure_that_has_not_run_says_so(dashboard, live_run, tmp_path):
    assert offpath("dashboard", "--export", tmp_path).returncode == 0
    view = View(dashboard.prometheus, json.loads((tmp_path / "paper-osmosis.json").read_text()))
    plots = [it for it in view.panels() if "xField" in it.get("options", {})]
    assert plots
    for panel in plots:
        [[(labels, _)]] = view.results(panel)
        x = panel["options"]["xField"].partition("\\")[0]
        assert (labels["_line"], labels[x]) == ("Not run yet", "0")


def test_a_user_s_experiment_gets_panels_in_which_names_stay_text(dashboard, live_run, tmp_path):
    done = offpath("dashboard", "--export", tmp_path, "--experiment", live_run / "flaky.py")
    assert done.returncode == 0, done.stderr
    board = json.loads((tmp_path / "paper-mine.json").read_text())
    assert_filled_and_sensitive_to_names(dashboard.prometheus, board)

    view = View(dashboard.prometheus, board)
    assert [run.partition(" ")[2] for run in view.options["run"]] == [TRICKY]
    assert view.shown("The paper's claims")[0][0]["claim"] == TRICKY
    samples = datafile.read(live_run / TRICKY / "mine/flaky/data.csv")
    for index, kind in enumerate([TRICKY, "plain"]):
        points = view.shown("Requests a second", index)
        assert {(it["_line"].strip(), it["clients"]) for it, _ in points} == {
            (TRICKY, "2"),
            (TRICKY, "10"),
        }
        for labels, value in points:
            own = [
                it
                for it in samples
                if (it["kind"], str(it["clients"])) == (kind, labels["clients"])
            ]
            assert value == pytest.approx(sum(it["rps"] for it in own) / len(own), rel=1e-4)


@pytest.mark.quiet
def test_a_sample_can_be_queried_within_two_seconds_while_the_run_goes_on(dashboard, tmp_path):
    file, data = toys.write(tmp_path, "slow"), tmp_path / "run/toy/slow/data.csv"
    (tmp_path / "slow.stall").touch()
    await_scrape(dashboard)
    command = [sys.executable, "-m", "offpath", "run", file, "--out", tmp_path / "run"]
    env = installation.environment() | Dashboard.environment(dashboard.folder)
    with subprocess.Popen(command, env=env) as run:
        try:
            eventually(lambda: data.exists() and data.read_text().count("\n") == 2)
            query = 'offpath_sample{experiment="toy/slow"}'
            [(_, value)] = eventually(lambda: dashboard.prometheus.now(query), seconds=2)
        finally:
            (tmp_path / "slow.stall").unlink()
    assert run.returncode == 0
    assert value == pytest.approx(datafile.read(data)[0]["speed"], rel=1e-4)

    # It names neither axes nor measures.
    [experiment] = catalogue.select([str(file)])
    board = provisioning.dashboards([experiment])["paper-toy"]
    eventually(lambda: View(dashboard.prometheus, board).gaps() == [])
    bars = replace(experiment, axes={"kind": "Kind"}, measures={"speed": "Speed"})
    view = View(dashboard.prometheus, provisioning.dashboards([bars])["paper-toy"])
    assert (view.panel("Speed")["type"], view.gaps()) == ("barchart", [])
    # An axis that is not named still keeps its samples apart.
    lines = {labels["_line"].replace(" ", "") for labels, _ in view.shown("Speed")}
    assert lines == {"fast1", "fast2", "slow1", "slow2"}


def test_a_stored_run_from_years_ago_is_shown_again(tmp_path):
    old = shutil.copytree(ROOT / "tests/stored/version1", tmp_path / "old")
    manifest = json.loads((old / "manifest.json").read_text())
    (old / "manifest.json").write_text(
        json.dumps(manifest | {"started": "2019-05-04T03:02:01+00:00"})
    )
    with Dashboard(tmp_path, old) as dashboard:
        board = provisioning.dashboards(catalogue.select(["nadino/fig9"]))["paper-nadino"]
        view = View(dashboard.prometheus, board)
        assert list(view.options["run"]) == ["2019-05-04T03:02:01+00:00 old"]
        assert view.gaps() == []


@pytest.mark.parametrize("paper", PAPERS)
def test_every_figure_of_a_paper_is_shown_beside_its_claims(paper_run, tmp_path, paper):
    run, experiments = paper_run(paper), catalogue.select([paper])
    if os.geteuid() != 0:
        results = {
            it.id: json.loads((run / it.id / "result.json").read_text()) for it in experiments
        }
        experiments = [it for it in experiments if "root" not in results[it.id].get("reason", "")]
    board = provisioning.dashboards(experiments)[f"paper-{paper}"]
    with Dashboard(tmp_path, run) as dashboard:
        view = View(dashboard.prometheus, board)
        assert view.gaps() == []
        panels = list(view.panels())
        for experiment in experiments:
            assert experiment.measures, f"{experiment.id} needs `measures` to get a plot"
            own = [it for it in panels if f'"{experiment.id}"' in it["targets"][0]["expr"]]
            [table] = [it for it in own if it["type"] == "table"]
            stated = json.loads((run / experiment.id / "result.json").read_text())["claims"]
            shown = {
                (it["claim"], it["paper"], it["verdict"]) for it, _ in next(view.results(table))
            }
            assert shown == {(it["text"], it["paper"], it["verdict"]) for it in stated}
            assert len(own) == len(experiment.measures) + 1

            x = label_of(next(iter(experiment.axes), "series"))
            for plot in [it for it in own if it is not table]:
                places = {labels[x] for found in view.results(plot) for labels, _ in found}
                assert plot["type"] == "barchart" or all(math.isfinite(float(it)) for it in places)


def test_every_dashboard_guards_its_variables_and_colours_every_verdict():
    assert set(BOARDS) == {*FOR_APPS, "live", "pods", *(f"paper-{paper}" for paper in PAPERS)}
    for board in BOARDS.values():
        found = board["templating"]["list"]
        assert {variable["regex"] for variable in found} <= {
            variables.SHOWN_AND_VALUE,
            variables.LABEL_NAMES,
        }
        queries = [it["expr"] for panel in board["panels"] for it in panel.get("targets", [])]
        for query in [*queries, *(variable["query"] for variable in found)]:
            for variable in found:
                query = query.replace(variables.matcher("", variable["name"]), "")
                if variable["regex"] == variables.LABEL_NAMES:
                    query = query.replace(variables.arguments(variable["name"]), "")
            assert not re.search(r"\$(?!__)", query), query
        assert all(verdict in json.dumps(board) for verdict in claims.MEANINGS) == (
            "offpath_claim_info" in json.dumps(board)
        )
