"""A BlueField's switch set-up, against a mock `devlink` that behaves as Linux's mlx5 does."""

import subprocess

import pytest

from harness import ROOT
from offpath.provision.image.tree import Tree

CARD = "pci/0000:03:00.0"
SUBFUNCTION = "auxiliary/mlx5_core.sf.2"
FOLDER = "sys/bus/pci/devices/0000:03:00.0/mlx5_core.sf.2"
#: A subfunction is probed a while after it has become active, and has no devices until it has been
#: reloaded with each of three parameters.
DEVLINK = f"""#!/bin/sh
case "$*" in
  "dev show") printf '%s\\n' {CARD}: '  nested_devlink:' '    auxiliary/mlx5_core.eth.0' ;;
  "port show") cat ports ;;
  "port add {CARD} flavour pcisf pfnum 0 sfnum 0")
    [ -e has-subfunctions ] || exit 1
    echo '{CARD}/229408: type eth netdev rep0 flavour pcisf pfnum 0 sfnum 0' | tee -a ports
    printf '  function:\\n    hw_addr 00:00:00:00:00:00 state inactive\\n' ;;
  "port function set "*" state active")
    echo "$*" >>calls; mkdir {FOLDER}; echo 0 >{FOLDER}/sfnum ;;
  "dev show {SUBFUNCTION}") echo >>asked; [ "$(wc -l <asked)" -gt 2 ] && touch probed ;;
  "dev param set {SUBFUNCTION} name enable_"*" value true cmode driverinit")
    [ -e probed ] && touch "$6" ;;
  "dev reload {SUBFUNCTION}")
    [ ! -e enable_eth ] || mkdir -p {FOLDER}/net/eth3
    [ -e enable_rdma ] && [ -e enable_roce ] && [ -e has-rdma ] || exit 0
    mkdir -p {FOLDER}/infiniband/mlx5_2 ;;
  "dev eswitch set "*) echo "$*" >>calls ;;
  *) exit 1 ;;
esac
"""
PORTS = f"""\
{CARD}/196608: type eth netdev pf0hpf flavour pcipf controller 1 pfnum 0 external true
{CARD}/196609: type eth netdev pf0vf0 flavour pcivf controller 1 pfnum 0 vfnum 0
auxiliary/mlx5_core.eth.0/262143: type eth netdev uplink0 flavour physical port 0
"""


def set_up(folder, *features):
    """Returns how it ended, its calls, and the ports that it bridged."""
    card = Tree(folder)
    script = (ROOT / "pkgs/systemd/bluefield/offpath-switchdev").read_text()
    card.write("bin/switchdev", script.replace("/sys/", "sys/"), 0o755)
    card.write("bin/devlink", DEVLINK, 0o755)
    card.write("bin/ip", '#!/bin/sh\n[ "$2" != show ] && echo "$*" >>calls\n', 0o755)
    for name in ("udevadm", "sleep"):
        card.write(f"bin/{name}", "#!/bin/sh\n", 0o755)
    card.write("ports", PORTS)
    card.write("sys/class/net/uplink0/address", "b8:ce:f6:01:02:03\n")
    for interface, name in {"uplink0": "p0", "pf0hpf": "c1pf0"}.items():
        card.write(f"sys/bus/pci/devices/0000:03:00.0/net/{interface}/phys_port_name", name)
    for feature in features:
        card.write(f"has-{feature}", "")
    environment = {"PATH": f"{folder}/bin:/usr/bin:/bin"}
    done = subprocess.run("switchdev", cwd=folder, env=environment, capture_output=True, text=True)
    calls = (folder / "calls").read_text().splitlines()
    assert (calls[0], calls[-1]) == (
        f"dev eswitch set {CARD} mode switchdev",
        "link set dev br0 up",
    )
    return done, calls, [call.split()[3] for call in calls if "master br0" in call]


def test_the_host_and_the_dpu_are_bridged_to_the_uplink(tmp_path):
    done, calls, bridged = set_up(tmp_path, "subfunctions", "rdma")
    assert (done.returncode, bridged) == (0, ["uplink0", "pf0hpf", "rep0"]), done.stderr
    assert f"port function set {CARD}/229408 hw_addr 02:ce:f6:01:02:03 state active" in calls
    assert (tmp_path / FOLDER / "infiniband/mlx5_2").is_dir()
    assert "link set dev eth3 down name enp3s0f0s0" in calls


@pytest.mark.parametrize(
    ("features", "cure"), [([], "MLX5_SF"), (["subfunctions"], "MLX5_INFINIBAND")]
)
def test_a_dpu_with_no_port_of_its_own_fails_but_still_serves_its_host(tmp_path, features, cure):
    done, _, bridged = set_up(tmp_path, *features)
    assert (done.returncode, bridged[:2]) == (1, ["uplink0", "pf0hpf"])
    assert cure in done.stderr
