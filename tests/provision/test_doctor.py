"""The doctor's lines for a real card, from what such a machine would report."""

import pytest

from harness import ROOT
from offpath.base.inventory import Inventory
from offpath.doctor import facts, machines

NO_DOCA = "libdoca_common cannot be loaded; install DOCA"


def judged(name, **changes):
    inventory = Inventory(ROOT / "hosts/inventories/cloudlab.toml")
    found = {
        "probe": {"verbs": None, "rdma_device": "mlx5_2", "doca": NO_DOCA, "alias_keys": None},
        "missing": [],
        "python": "3.10.12",
        "imports": True,
        "clocksource": "tsc",
        "clock_ahead_s": 0.1,
        "hugepages": {"nr": 8192, "free": 8192},
        "locked_bytes": -1,
        "interface": "enp3s0f0s0",
        "mtu": 1500,
        "card": {"driver": "mlx5_core", "board_id": "MT_0000000703", "fw_ver": "24.45.1020"},
        "switch_modes": ["switchdev", "switchdev"],
        "rshim": "BF_MODE         DPU mode",
    }
    findings = machines.judge(inventory, inventory.machines[name], found | changes)
    return {it.check: it for it in findings}


@pytest.mark.parametrize("name", ["left", "left-dpu"])
def test_a_card_without_doca_passes_and_shows_its_firmware(name):
    found = judged(name)
    assert {it.check: it.state for it in found.values() if it.state != "ok"} == {"DOCA": "absent"}
    assert (found["DOCA"].cure, found["card mode"].state) == ("install DOCA", "ok")
    assert found["RDMA device"].detail.endswith("firmware 24.45.1020")


@pytest.mark.parametrize(
    ("name", "changes", "check", "cure"),
    [
        ("left", {"rshim": "BOOT_MODE 1\nBF_MODE         NIC mode"}, "card mode", "mlxconfig"),
        ("left-dpu", {"switch_modes": ["legacy"]}, "card mode", "offpath-switchdev"),
        ("left-dpu", {"switch_modes": []}, "card mode", "DPU mode"),
        ("left-dpu", {"interface": "eth2"}, "fabric port", "fabric.interface"),
        ("left-dpu", {"clock_ahead_s": -1.7e9}, "clock", "deploy"),
        ("left-dpu", {"hugepages": {"nr": 0, "free": 0}}, "huge pages", "deploy"),
        ("left", {"locked_bytes": 8 << 20}, "locked memory", "memlock"),
    ],
)
def test_each_fault_fails_its_own_line_with_a_cure(name, changes, check, cure):
    failed = [it for it in judged(name, **changes).values() if it.state == "FAILED"]
    assert [(it.machine, it.check, cure in it.cure) for it in failed] == [(name, check, True)]


def test_the_switch_s_modes_are_read_for_ports_and_not_for_subfunctions(tmp_path, monkeypatch):
    (devlink := tmp_path / "devlink").write_text("""#!/bin/sh
case $* in
  "dev show") printf '%s\\n' pci/0000:03:00.0 pci/0000:03:00.1 auxiliary/mlx5_core.sf.2 ;;
  *00.0) echo "$4: mode switchdev inline-mode none encap-mode basic" ;;
  *00.1) echo "$4: mode legacy inline-mode none encap-mode basic" ;;
  *) exit 1 ;;
esac
""")
    devlink.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert facts._switch_modes() == ["switchdev", "legacy"]
