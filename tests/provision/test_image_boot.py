"""The Debian images, built and booted once. The tests follow those two machines' lives in order."""

import json
import os
import shlex
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import tomli_w

from bfb_files import stand_in_base
from harness import ROOT, eventually, offpath
from image_guests import HUGEPAGES, TIME_LIMIT_S, VERBOSE, Lab, network
from offpath.provision.image import disk, tools

pytestmark = [
    pytest.mark.root,
    pytest.mark.guests,
    pytest.mark.full,
    pytest.mark.timeout(3 * TIME_LIMIT_S),
]

MACHINES = ["worker1", "worker1-dpu"]
DISK_BYTES = 4 << 30


def build(lab, role, *options):
    out = lab.folder / role
    done = offpath("image", "build", role, "--inventory", lab.inventory, "--out", out, *options)
    assert (done.returncode, done.stdout) == (0, f"{out}\n"), done.stderr
    assert "warning" not in done.stderr
    return out


def build_worker(lab):
    options = f"{lab.host.kernel_options} {VERBOSE}"
    image = build(lab, "worker", "--format", "disk", "--append", options) / "disk.img"
    # As when it is written to a real disk, which is larger.
    os.truncate(image, DISK_BYTES)
    return image


def build_dpu(lab):
    """Returns a folder with what has been taken back out of the BFB."""
    base = stand_in_base(lab.folder / "base.bfb")
    bfb = build(lab, "dpu", "--base", base, "--append", VERBOSE) / "virtual.bfb"
    done = offpath("bfb", "inspect", bfb, "--extract", lab.folder / "extracted")
    assert done.returncode == 0, done.stderr
    return lab.folder / "extracted"


def write_app(folder):
    folder.mkdir()
    shutil.copy(ROOT / "tests/support/functions/inspector.py", folder)
    commands = {"echo": ["offpath-echo"], "inspect": ["python3", "inspector.py"]}
    app = {
        "tenants": {"shop": {"buffers": 256}},
        "functions": {name: {"command": command} for name, command in commands.items()},
        "routes": [{"path": f"/{name}", "function": name, "deadline": "60s"} for name in commands],
    }
    (folder / "app.toml").write_text(tomli_w.dumps(app))
    return folder / "app.toml"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Both have booted with no network: the worker's cable is out, and its link has no address."""
    folder = tmp_path_factory.mktemp("images")
    with pytest.MonkeyPatch.context() as patch, Lab(folder) as lab:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        with ThreadPoolExecutor() as threads:
            image, extracted = threads.submit(build_worker, lab), threads.submit(build_dpu, lab)
            # A guest ends with the thread that has started it.
            lab.boot_dpu(extracted.result())
            lab.boot_disk(image.result())
        lab.worker.await_boot()
        lab.dpu.await_boot()
        lab.plug_in()
        yield lab
    for name in ("worker", "dpu", "extracted"):
        shutil.rmtree(folder / name)


@pytest.fixture(scope="module")
def deployed(lab):
    link = shlex.quote(network("enp0s2", "192.168.100.1/30"))
    lab.run(
        "worker1",
        f"printf %s {link} >/etc/systemd/network/10-offpath-link.network; networkctl reload",
    )
    # On a busy machine, the DPU's udev gets to its end of the link long after the boot.
    probe = "if ping -c1 -w5 192.168.100.2 >/dev/null 2>&1; then echo up; fi"
    eventually(lambda: lab.run("worker1", probe), TIME_LIMIT_S)
    app, key = write_app(lab.folder / "app"), os.urandom(32).hex()
    for name in MACHINES:
        lab.hand_over(name, app, key)
    await_service(lab)
    return lab


def await_service(lab):
    def answers():
        time.sleep(1)
        with suppress(OSError):
            return lab.request("/echo?up") == (200, b"up") and lab.request("/inspect")[0] == 200

    eventually(answers, TIME_LIMIT_S)


def root_of(lab):
    return f"{lab.folder}/worker/disk.img?offset={disk.ROOT_AT_MIB * disk.MIB}"


def assert_serves(lab):
    body = os.urandom(20_000)
    assert lab.request("/echo", body) == (200, body)


def test_the_dpu_says_that_it_is_ready(lab):
    assert "Finished offpath-ready.service" in lab.dpu.console()
    assert "Starting offpath.service" not in lab.dpu.console()


def test_the_worker_has_booted_through_uefi_and_filled_its_disk(lab):
    firmware, hugepages, size, iommu = lab.run(
        "worker1",
        """cat /sys/firmware/efi/fw_platform_size /proc/sys/vm/nr_hugepages
        df -B1 --output=size / | tail -1; dmesg | grep 'iommu: Default domain type'""",
    ).splitlines()
    assert (firmware, int(hugepages)) == ("64", HUGEPAGES)
    assert int(size) > 0.8 * DISK_BYTES
    assert "Passthrough" in iommu


def test_a_new_machine_has_no_secret_and_takes_no_password(lab):
    found = lab.run(
        "worker1",
        """find /etc/offpath/secrets /var/lib/offpath -type f
        cut -d: -f2 /etc/passwd /etc/shadow | grep -v '^[x!*]*$' || true
        find /etc/ssh -name 'ssh_host_*key' ! -newer /proc/1
        systemctl is-active offpath.service || true""",
    )
    assert found == "inactive"
    listening = [it.split()[3] for it in lab.run("worker1", "ss -Hltn").splitlines()]
    assert {it for it in listening if not it.startswith("127.")} == {"0.0.0.0:22", "[::]:22"}
    stranger = lab.login("worker1").command("-o", "PubkeyAuthentication=no")
    refusal = subprocess.run([*stranger, "true"], capture_output=True, text=True).stderr
    assert "Permission denied (publickey)" in refusal


def test_a_request_goes_through_the_engine_on_the_dpu(deployed):
    assert_serves(deployed)
    script = "uname -m; systemctl is-system-running || systemctl --failed; ps -u offpath -o args="
    worker, dpu = (deployed.run(name, script) for name in MACHINES)
    assert worker.startswith("x86_64\nrunning\n"), worker
    assert dpu.startswith("aarch64\nrunning\n"), dpu
    for process, machines in {"offpath-echo": [worker], "offpathd engine": [dpu]}.items():
        assert [it for it in (worker, dpu) if process in it] == machines


def test_a_function_is_confined(deployed):
    status, body = deployed.request("/inspect")
    assert status == 200, body
    assert json.loads(body) == {
        "is_root": False,
        "capabilities": 0,
        "has_seccomp": True,
        "reads": [],
        "writes": ["/var/lib/offpath-data", "/tmp"],
    }


def test_root_can_steer_the_hardened_service(deployed):
    status = deployed.run("worker1", "OFFPATH_STATE_DIR=/run/offpath offpathd weight shop 3")
    assert json.loads(status)["weights"] == {"shop": 3}


def test_the_tools_run(deployed):
    common = "wrk --version | grep -q Copyright; dpdk-hugepages.py --show; ibv_devices"
    assert "rxe_enp0s1" in deployed.run("worker1", f"nginx -v; haproxy -v; {common}")
    assert "rxe_enp0s1" in deployed.run("worker1-dpu", f"sfdisk -V; mcopy -V; {common}")


def test_deploy_provisions_both_images(deployed):
    read_key = "cat /etc/offpath/secrets/cluster-key"
    old = deployed.run("worker1", read_key)
    deployed.deploy(deployed.folder / "app/app.toml")
    [new] = {deployed.run(name, read_key) for name in MACHINES}
    assert new != old
    assert_serves(deployed)


def test_a_worker_serves_again_after_a_reboot_with_no_deploy(deployed):
    deployed.worker.monitor("system_powerdown")
    assert deployed.worker.complaints() == []
    deployed.boot_disk(deployed.folder / "worker/disk.img")
    deployed.worker.await_boot()
    deployed.plug_in()
    await_service(deployed)


def test_power_off_is_clean_though_the_network_came_late(deployed):
    deployed.run("worker1-dpu", "systemd-run --on-active=1 --timer-property=AccuracySec=1 poweroff")
    assert deployed.dpu.complaints() == []
    deployed.worker.monitor("system_powerdown")
    assert deployed.worker.complaints() == []
    for machine in (deployed.dpu, deployed.worker):
        assert "Stopped offpath.service" in machine.console()
    summary = tools.run("debugfs", "-R", "stats -h", root_of(deployed)).decode()
    assert "has_journal" in summary
    assert "needs_recovery" not in summary
