"""The hardware guide's commands on `offpath vm up`. The tests follow one lab's life in order."""

import csv
import json
import re
import struct
import urllib.request

import pytest

from harness import ROOT, offpath
from offpath.runner import catalogue
from offpath.targets.vm.lab import link
from paper_runs import read

NEED_RDMA = [it.id for it in catalogue.select(["swift", "nadino/fig12"])]


def frame(protocol, port):
    packet = bytes([0x45, *bytes(8), protocol, *bytes(6), 192, 168, 100, 2])
    return bytes(12) + b"\x08\x00" + packet + struct.pack("!HH", 40000, port)


def test_the_link_to_a_dpu_carries_only_management():
    assert [link.refusal(it) for it in (frame(6, 22), frame(1, 0))] == [None, None]
    assert link.refusal(frame(6, 7402)) == "TCP to 192.168.100.2:7402"
    assert link.refusal(frame(17, 22)) == "UDP to 192.168.100.2:22"


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "inventory.toml").write_text("mine")
    for command, cause in {"up": "holds something else", "down": "holds no lab"}.items():
        done = offpath("vm", command, tmp_path)
        assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert [(it.name, it.read_text()) for it in tmp_path.iterdir()] == [("inventory.toml", "mine")]


def succeed(*arguments):
    done = offpath(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def deploy(lab, *options):
    """Returns the machines that it changed, and its last line."""
    done = succeed("deploy", lab, *options)
    changed = re.findall(r"^(\S+) +: ok=\d+ +changed=[1-9]", done.stderr, re.MULTILINE)
    return sorted(changed), done.stdout.strip()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A copy of its inventory, as the guide has."""
    folder = tmp_path_factory.mktemp("lab")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        assert succeed("vm", "up", folder / "vm").stdout == f"{folder}/vm/inventory.toml\n"
        try:
            (folder / "lab.toml").write_text((folder / "vm/inventory.toml").read_text())
            yield folder / "lab.toml"
        finally:
            succeed("vm", "down", folder / "vm")
        assert (
            offpath("doctor", "--target", folder / "lab.toml", "--out", folder / "out").returncode
            == 1
        )
    assert [it.read_text() for it in folder.glob("vm/*/refused-on-link")] == ["", ""]


@pytest.mark.full
@pytest.mark.guests
@pytest.mark.timeout(5400)
class TestTheGuide:
    def test_deploy_provisions_every_machine_and_a_second_changes_nothing(self, lab):
        assert succeed("check", lab).stderr == ""
        assert "is up in" in offpath("vm", "up", lab.with_name("vm")).stderr
        assert deploy(lab, "--only", "left", "--only", "right")[0] == ["left", "right"]
        assert deploy(lab)[0] == ["left-dpu", "right-dpu"]
        assert deploy(lab)[0] == []

    def test_the_doctor_passes_with_the_fabric_s_device_though_another_comes_first(
        self, lab, tmp_path
    ):
        checks = json.loads(
            succeed("doctor", "--target", lab, "--json", "--out", tmp_path / "out").stdout
        )
        found = {(it["machine"], it["check"]): it["detail"] for it in checks["checks"]}
        assert found["left", "RDMA device"].startswith("rxe_enp0s2")
        assert found["left, right", "engines on the DPUs"] == "payloads came back intact"

    def test_a_dpu_that_reboots_serves_again_after_one_deploy(self, lab):
        app = ["--app", ROOT / "examples/echo/app.toml"]
        deploy(lab, *app)
        bfb = lab.with_name("vm") / "images/virtual/virtual.bfb"
        succeed("bfb", "flash", bfb, "--inventory", lab, "--node", "left")
        changed, outcome = deploy(lab, *app)
        assert changed == ["left-dpu"]
        url = outcome.rpartition(" ")[2]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}/echo?again", timeout=60) as reply:
            assert reply.read() == b"again"
        deploy(lab, "--remove-app")

    def test_figure_16_has_engines_on_the_dpus(self, lab, tmp_path):
        succeed("run", "nadino/fig16", "--quick", "--target", lab, "--out", tmp_path)
        folder = tmp_path / "nadino/fig16"
        assert json.loads((folder / "result.json").read_text())["fidelity"] == "emulated"
        with (folder / "data.csv").open() as file:
            rates = [
                float(it["rps"]) for it in csv.DictReader(file) if it["series"] == "engine-dpu"
            ]
        assert min(rates) > 0
        assert "offpath: running" in (folder / "logs/repeat-0/engine-dpu@right-dpu.log").read_text()

    @pytest.mark.parametrize("name", NEED_RDMA)
    def test_what_needs_rdma_runs_on_the_machines(self, lab, tmp_path, name):
        done = succeed("run", name, "--quick", "--target", lab, "--out", tmp_path)
        assert f"{name}: ok" in done.stderr
        result, samples = read(tmp_path, name)
        assert (result["target"], result["fidelity"]) == ("inventory", "emulated")
        assert "left" in result["machines"]
        assert not any(it.get("errors") for it in samples)
