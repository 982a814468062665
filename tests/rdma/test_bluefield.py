"""What only a card could run, on the stand-ins for DOCA and for mlx5's alias keys."""

import http.client
import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from cards import HOST_PCI, Card, rust_tests
from checked_load import Load, Shopper, kill_each
from harness import App, eventually
from offpath import apps, installation
from offpath.base import parts
from offpath.targets import Local, Place
from offpath.targets.vm.cluster import fabric_address
from offpath.targets.vm.job import Job

pytestmark = pytest.mark.timeout(1500)

SLOW_S = 120
DOCA, ALIAS = {"alias_keys": False}, {"doca": False}


@pytest.fixture
def card(tmp_path):
    return Card(tmp_path / "card")


@pytest.mark.lambdas
def test_the_channel_suite_passes_on_comch(card):
    [suite] = [it for it in rust_tests("offpath-channel") if "/conformance-" in it]
    variables = card.environment("both") | {"OFFPATH_TEST_CARD": HOST_PCI}
    # A server is named after its process.
    subprocess.run([suite, "--test-threads=1", "--skip=sk_msg"], env=variables, check=True)
    assert card.used() == {"comch", "comch consumer"}


@pytest.mark.parametrize(
    ("steps", "rule"),
    [
        ("doca_pe_create(&it);", "objects were leaked"),
        ("doca_pe_create(&it); doca_pe_destroy(it); doca_pe_progress(it);", "has been destroyed"),
        ("doca_mmap_create(&it); doca_mmap_start(it);", "needs a device and a range"),
        ("doca_devinfo_create_list(&it, &it);", "the log must be on"),
    ],
)
def test_the_stand_in_aborts_on_misuse(card, tmp_path, steps, rule):
    source, program = f"void *it; int main(void) {{ {steps} }}", tmp_path / "misuse"
    command = ["cc", "-std=gnu89", "-w", "-xc", "-", "-xnone", card.library, "-o", program]
    subprocess.run(command, input=source.encode(), check=True)
    done = subprocess.run(program, env=card.environment("both"), capture_output=True, text=True)
    assert (done.returncode, rule in done.stderr) == (-6, True), done.stderr


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"LD_LIBRARY_PATH": ""}, "cannot be loaded"), ({"CARD_DOCA_VERSION": "2.9.1"}, "too old")],
)
def test_comch_without_a_fit_doca_is_refused_and_not_replaced(stage, card, variables, cause):
    network = {"fabric": "tcp", "channel": "comch-event"}
    manifest = {"nodes": ["a"], "network": network, "functions": {"f": {"command": ["true"]}}}
    addresses = dict.fromkeys(["agent", "engine", "fabric"], "127.0.0.1:0")
    site = {"key": "5a" * 32, "role": "host", "node": "a", "nodes": {"a": addresses}}
    site["windows"] = {"default": "window"}
    app = App(stage, manifest, site=site, as_nobody=False, env=card.environment("host") | variables)
    assert app.process.wait(20) == 1
    assert "Comch channel needs DOCA" in app.log
    assert cause in app.log


@pytest.fixture
def guest(rdma_guests):
    """With the stand-in built where it can see it."""
    guest = rdma_guests.cluster.guest(Place(0))
    guest.cluster = rdma_guests.cluster
    guest.card = Card(rdma_guests.cluster.scratch / secrets.token_hex(4))
    return guest


@pytest.mark.parametrize(
    ("card", "features"),
    [(DOCA, {"doca key", "dma"}), (ALIAS, {"alias key"})],
    ids=["doca", "alias"],
)
def test_the_fabric_suite_passes_on_the_host_s_memory(guest, card, features):
    [suite] = [it for it in rust_tests("offpath-fabric", "offpath-verbs") if "/conformance-" in it]
    # The guest caches what it has seen of the checkout.
    command = [
        shutil.copy(suite, guest.card.folder),
        "--ignored",
        "bluefield",
        *["--skip=dma"] * ("dma" not in features),
    ]
    job = Job(
        guest,
        command,
        guest.card.folder / "out",
        environment=guest.card.environment("both", **card),
    )
    assert job.wait(600) == 0, job.output()
    assert guest.card.used() == features


class SplitApp(ExitStack):
    """Each node's host and DPU, and the ingress, as parts in one guest. It is like an `App`."""

    def __init__(self, guest, manifest, host, dpu):
        super().__init__()
        self.guest, folder, ip = guest, guest.card.folder, fabric_address(Place(0))
        (folder / "app.toml").write_text(apps.as_toml(manifest))
        nodes = {
            name: {it: f"{ip}:{guest.cluster.new_port()}" for it in ("agent", "engine", "fabric")}
            for name in manifest["nodes"]
        }
        with Local(folder) as outside:
            self.address = outside.reserve_address()
        port, key = guest.cluster.new_port(), secrets.token_hex(32)
        sides = {"host": host, "dpu": dpu}
        self.parts = {}
        for role, node in [("ingress", "ingress"), *((it, name) for name in nodes for it in sides)]:
            site = json.dumps({"key": key, "role": role, "node": node, "nodes": nodes})
            command = [
                "offpathd",
                "up",
                f"{folder}/app.toml",
                "--site=-",
                f"--listen=0.0.0.0:{port}",
            ]
            variables = guest.card.environment(role, **sides[role]) if role in sides else {}
            log = folder / f"{role}-{node}.log"
            job = self.parts[role, node] = Job(
                guest, command, log, environment=variables, secret=site
            )
            self.callback(lambda it=job: (it.stop(), print(it.output())))
        guest.forward(self.address, port)
        self.callback(guest.stop_forwarding, self.address)

    def await_ready(self):
        def is_ready():
            assert all(it.poll() is None for it in self.parts.values())
            said = [it.output() for it in self.parts.values()]
            return all("offpath: serving" in it or "offpath: running" in it for it in said)

        eventually(is_ready, SLOW_S)

    def status(self):
        return parts.status({" ".join(name): it.ask for name, it in self.parts.items()}, "part")

    def assert_idle(self):
        eventually(lambda: {it["in_use"] for it in self.status()["pools"]} == {0}, SLOW_S)

    def pids(self):
        return {it["name"]: it["pid"] for it in self.status()["processes"]}

    def connect(self, timeout):
        return http.client.HTTPConnection(self.address, timeout=timeout)


def example(name, **network):
    manifest = apps.check(installation.example(name))
    manifest["network"] |= {"fabric": "doca", **network}
    for route in manifest["routes"]:
        route["deadline"] = "60s"
    return manifest


@pytest.mark.parametrize(
    ("host", "dpu", "network", "features"),
    [
        pytest.param({}, {}, {}, {"doca key", "comch"}, id="both have doca"),
        pytest.param({}, ALIAS, {}, {"alias key"}, id="the dpu has none"),
        pytest.param(ALIAS, {}, {}, {"alias key"}, id="the host has none", marks=pytest.mark.full),
        pytest.param(
            {},
            {},
            {"pool_import": "alias"},
            {"alias key", "comch"},
            id="by choice",
            marks=pytest.mark.full,
        ),
        pytest.param(
            {},
            {},
            {"mode": "on-path", "channel": "comch-poll"},
            {"dma", "comch", "comch consumer"},
            id="on-path and polled",
            marks=pytest.mark.full,
        ),
    ],
)
def test_an_engine_takes_what_both_sides_of_its_card_offer(guest, host, dpu, network, features):
    with SplitApp(guest, example("echo", **network), host, dpu) as app:
        app.await_ready()
        connection = app.connect(SLOW_S)
        for body in map(os.urandom, [1, 4096, 30000]):
            connection.request("POST", "/echo", body)
            assert connection.getresponse().read() == body
        connection.close()
        app.assert_idle()
    assert guest.card.used() == features


def test_a_card_that_offers_neither_way_is_refused_with_both_causes(guest):
    with SplitApp(guest, example("echo"), DOCA | ALIAS, DOCA | ALIAS) as app:
        for part in [it for (role, _), it in app.parts.items() if role != "ingress"]:
            assert part.wait(SLOW_S) == 1
            assert "by DOCA: libdoca_common cannot be loaded" in part.output()
            assert "by an alias key: on rxe0, its firmware has no alias keys" in part.output()


@pytest.mark.full
@pytest.mark.parametrize(
    ("card", "features"),
    [(DOCA, {"doca key", "comch"}), (ALIAS, {"alias key"})],
    ids=["doca", "alias"],
)
def test_boutique_survives_the_death_of_each_process(guest, card, features):
    def kill(pids):
        listed = " ".join(map(str, pids))
        guest.shell(f"kill -9 {listed}")
        eventually(lambda: not guest.attempt(f"cd /proc; ls -d {listed} 2>/dev/null")[1], SLOW_S)

    def with_its_engine(names):
        """A host's exports end with its agent."""
        return {*names, *(it.replace("agent@", "engine@") for it in names)}

    with SplitApp(guest, example("boutique"), card, card) as app:
        app.await_ready()
        names = list(app.pids())
        assert len(names) == 15
        with Load(app, Shopper, clients=2, hang_s=50).running() as load:
            kill_each(app, load, [*([it] for it in names), names], SLOW_S, kill, with_its_engine)
        app.assert_idle()
    assert guest.card.used() == features
