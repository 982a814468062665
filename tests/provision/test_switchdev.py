"""A BlueField's switch set-up, against a mock `devlink` that prints what a card's does."""

import subprocess

import pytest

from harness import ROOT
from offpath.provision.image.tree import Tree

CARD = "pci/0000:03:00.0"
DEVLINK = f"""#!/bin/sh
case "$*" in
  "dev show") printf '%s\\n' {CARD}: '  nested_devlink:' '    auxiliary/mlx5_core.eth.0' ;;
  "port show") cat ports ;;
  "port add {CARD} flavour pcisf pfnum 0 sfnum 0")
    [ -e has-subfunctions ] || exit 1
    echo '{CARD}/229408: type eth netdev rep0 flavour pcisf pfnum 0 sfnum 0' | tee -a ports
    printf '  function:\\n    hw_addr 00:00:00:00:00:00 state inactive\\n' ;;
  *) echo "$*" >>calls ;;
esac
"""
PORTS = f"""\
{CARD}/196608: type eth netdev pf0hpf flavour pcipf controller 1 pfnum 0 external true
{CARD}/196609: type eth netdev pf0vf0 flavour pcivf controller 1 pfnum 0 vfnum 0
auxiliary/mlx5_core.eth.0/262143: type eth netdev uplink0 flavour physical port 0
"""


@pytest.mark.parametrize("has_subfunctions", [True, False])
def test_the_host_and_the_dpu_are_bridged_to_the_uplink(tmp_path, has_subfunctions):
    card = Tree(tmp_path)
    script = (ROOT / "pkgs/systemd/bluefield/offpath-switchdev").read_text()
    card.write("bin/switchdev", script.replace("/sys/", "sys/"), 0o755)
    card.write("bin/devlink", DEVLINK, 0o755)
    card.write("bin/ip", '#!/bin/sh\n[ "$2" != show ] && echo "$*" >>calls\n', 0o755)
    card.write("bin/udevadm", "#!/bin/sh\n", 0o755)
    card.write("ports", PORTS)
    card.write("sys/class/net/uplink0/address", "b8:ce:f6:01:02:03\n")
    for interface, name in {"uplink0": "p0", "pf0hpf": "c1pf0"}.items():
        card.write(f"sys/bus/pci/devices/0000:03:00.0/net/{interface}/phys_port_name", name)
    if has_subfunctions:
        card.write("has-subfunctions", "")

    environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    done = subprocess.run("switchdev", cwd=tmp_path, env=environment, capture_output=True)

    calls = (tmp_path / "calls").read_text().splitlines()
    assert calls[0] == f"dev eswitch set {CARD} mode switchdev"
    assert calls[-1] == "link set dev br0 up"
    bridged = [call.split()[3] for call in calls if "master br0" in call]
    if has_subfunctions:
        assert (done.returncode, bridged) == (0, ["uplink0", "pf0hpf", "rep0"])
        assert f"port function set {CARD}/229408 hw_addr 02:ce:f6:01:02:03 state active" in calls
    else:
        assert (done.returncode, bridged) == (1, ["uplink0", "pf0hpf"])
        assert b"the kernel needs MLX5_SF" in done.stderr
