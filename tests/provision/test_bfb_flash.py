"""`offpath bfb flash`, against a mock of the rshim driver."""

import gzip
import os
import pty
import random
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, PIPE

import pytest
import tomli_w

from bfb_files import firmware, stand_in_base, stand_in_kernel, write_stream
from harness import eventually, offpath
from hosts import Hosts
from offpath import installation
from offpath.provision.bfb.installer import EMMC
from offpath.provision.bfb.pack import pack
from rshim_mock import READY_LOG, MockRshim

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfb")
    inputs = {"kernel": folder / "Image", "initrd": folder / "initramfs"}
    inputs["kernel"].write_bytes(kernel := stand_in_kernel())
    inputs["initrd"].write_bytes(random.Random(2).randbytes(3_000_001))
    inputs["base"] = stand_in_base(folder / "base")
    for name, device, disk in [("bf2", "bf2", None), ("bf3", "bf3", None), ("emmc", "bf2", EMMC)]:
        pack(**inputs, device=device, install=disk, out=folder / name)
    good = (folder / "bf2").read_bytes()
    (folder / "truncated").write_bytes(good[:-8])
    (folder / "corrupt").write_bytes(good[:-99] + bytes([good[-99] ^ 1]) + good[-98:])
    write_stream(folder / "gzip", firmware() | {("image", 0): gzip.compress(kernel)})
    write_stream(folder / "foreign-bf2", firmware([0, 1]) | {("image", 0): kernel})
    write_stream(folder / "bundle", firmware() | {("image", 0): kernel, ("capsule", 0): b"new"})
    return folder


@pytest.fixture
def card(tmp_path):
    with ExitStack() as cards:
        # The name must reach the shell, and the remote shell, as it is.
        yield lambda **it: cards.enter_context(MockRshim(tmp_path / "rshim '0' $HOME;", **it))


def flash(file, rshim, *flags, stdin=DEVNULL):
    return offpath("bfb", "flash", file, "--rshim", rshim.folder, *flags, stdin=stdin)


@pytest.mark.parametrize(("name", "state"), [("bf2", {"old": True}), ("bf3", {"generation": 3})])
def test_the_card_gets_the_file_and_its_log_is_shown(files, card, name, state):
    rshim = card(**state)
    before = rshim.misc
    done = flash(files / name, rshim, "--yes")
    assert done.returncode == 0, done.stderr
    assert rshim.received == (files / name).read_bytes()
    assert done.stdout == f"the BlueField-{name[2]} at {rshim.folder} is up\n"
    assert "run from RAM" in done.stderr
    assert "(MiB): 2/3" in done.stderr
    assert done.stderr.count("DDR POST passed") == done.stderr.count("DPU is ready") == 1
    assert "Secure Boot" not in done.stderr
    assert rshim.misc == before


@pytest.mark.parametrize("old", [False, True])
def test_a_stall_longer_than_the_drivers_time_limit_is_waited_out(files, card, old):
    rshim = card(old=old, boot_timeout=1, stall_at=1_000_008, stall_seconds=1.5 if old else 4)
    done = flash(files / "bf2", rshim, "--yes", "--no-wait")
    assert done.returncode == 0, done.stderr
    assert rshim.received == (files / "bf2").read_bytes()
    assert old or "has paused" in done.stderr
    assert "BOOT_TIMEOUT    1 " in rshim.misc


@pytest.mark.parametrize(
    "state",
    [
        {"stall_at": 800},
        # Past the point where all is written to the pipe.
        {"stall_at": 3_020_000, "old": True},
        pytest.param({"stall_at": 800, "hangs": True}, marks=pytest.mark.full),
    ],
)
def test_an_endless_stall_times_out(files, card, state):
    rshim = card(**state)
    done = flash(files / "bf2", rshim, "--yes", "--stall-timeout", 1)
    assert done.returncode == 1
    assert "timed out" in done.stderr
    assert "--stall-timeout" in done.stderr
    assert "DDR POST passed" in done.stderr
    assert len(rshim.received) == state["stall_at"]
    assert "BOOT_TIMEOUT    300 " in rshim.misc


@pytest.mark.parametrize(
    ("name", "state", "cause"),
    [
        ("truncated", {}, "is truncated"),
        ("corrupt", {}, "`initramfs` does not match its CRC"),
        ("bf2", {"generation": 3}, "is for a BlueField-2, and the card is a BlueField-3"),
        ("foreign-bf2", {"generation": 3}, "is for a BlueField-2, and the card is a BlueField-3"),
        ("gzip", {}, "compressed with gzip"),
        ("base", {}, "holds no kernel"),
        ("emmc", {}, f"erases the card's {EMMC}"),
        ("bundle", {}, "carries firmware updates (capsule)"),
        ("bf2", {"drop_mode": 1}, "another back end"),
        ("bf2", {"generation": 1}, "reports BlueField-1"),
        ("bf3", {"generation": 3, "locked_mode": 1}, "secure NIC mode"),
        ("bf3", {"generation": 3, "bf_mode": "NIC mode"}, "is in NIC mode"),
    ],
)
def test_what_cannot_work_is_refused_before_the_reset(files, card, name, state, cause):
    rshim = card(**state)
    done = flash(files / name, rshim, "--yes")
    assert (done.returncode, rshim.received) == (2, None)
    assert cause in done.stderr


def test_a_folder_that_is_no_rshim_gains_no_file(files, tmp_path):
    done = offpath("bfb", "flash", files / "bf2", "--rshim", tmp_path, "--yes")
    assert done.returncode == 2
    assert "another backend already attached" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_card_that_is_being_flashed_is_left_to_it(files, card):
    rshim = card(is_boot_open=True)
    done = flash(files / "bf2", rshim, "--yes")
    assert (done.returncode, rshim.received) == (1, None)
    assert "another program is flashing" in done.stderr


def test_it_asks_before_the_reset(files, card):
    rshim = card()
    done = flash(files / "bf2", rshim)
    assert (done.returncode, rshim.received) == (2, None)
    assert "add --yes" in done.stderr
    keyboard, terminal = pty.openpty()
    for answer, code in [(b"\n", 1), (b"Yes\n", 0)]:
        os.write(keyboard, answer)
        done = flash(files / "bf2", rshim, "--no-wait", stdin=terminal)
        assert "Go on? [y/N]" in done.stderr
        assert (done.returncode, rshim.received is None) == (code, bool(code))
    os.close(keyboard)
    os.close(terminal)


def test_installing_takes_the_flag_on_both_sides(files, card):
    rshim = card(boots=[["INFO[MISC]: Installation finished"], READY_LOG])
    done = flash(files / "bf2", rshim, "--yes", "--install")
    assert (done.returncode, rshim.received) == (2, None)
    done = flash(files / "emmc", rshim, "--yes", "--install")
    assert done.returncode == 0, done.stderr
    assert f"ERASES the card's {EMMC}" in done.stderr
    assert "DPU is ready" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("state", "seconds", "code", "words"),
    [
        ({"boots": [], "keeps_log": True}, 1, 1, "did not say in 1 s"),
        ({"boots": [], "keeps_log": True, "old": True}, 1, 1, "did not say in 1 s"),
        ({"boots": [["ERR[MISC]: CRITICAL ERROR: no disk"]]}, 60, 1, "failed: ERR[MISC]: CRITICAL"),
        ({"boots": [["INFO[MISC]: Linux up"]]}, 60, 0, "not one of Offpath's images"),
    ],
)
def test_only_this_boots_log_decides(files, card, state, seconds, code, words):
    done = flash(files / "bf2", card(**state), "--yes", "--boot-timeout", seconds)
    assert done.returncode == code
    assert words in done.stderr


@pytest.mark.full
def test_a_signal_frees_the_rshim(files, card):
    rshim = card(stall_at=800, old=True)
    before = rshim.misc
    command = ["bfb", "flash", files / "bf2", "--rshim", rshim.folder, "--yes"]
    with subprocess.Popen([sys.executable, "-m", "offpath", *command], stderr=PIPE) as process:
        eventually(lambda: rshim.received)
        process.send_signal(signal.SIGTERM)
        assert b"flash again" in process.stderr.read()
    assert process.returncode
    eventually(lambda: rshim.misc == before)


@contextmanager
def sshd(folder):
    """A real one on loopback, with accounts of its own. Gives its port and a client's settings."""
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "passwd").write_text("root:*:0:0::/:/bin/sh\nsshd:*:65534:65534::/:/bin/false\n")
    (folder / "config").write_text(
        f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
        "StrictHostKeyChecking accept-new\nKexAlgorithms curve25519-sha256\n"
    )
    settings = [f"ListenAddress=127.0.0.1:{port}", f"AuthorizedKeysFile={folder}/user.pub"]
    settings += [f"HostKey={folder}/host", "StrictModes=no", "PasswordAuthentication=no"]
    script = (
        "mount -t tmpfs run /run && mkdir /run/sshd && mount --bind passwd /etc/passwd && "
        'exec "$0" -D -E "$PWD/log" -f /dev/null "$@"'
    )
    command = ["unshare", "--mount", "sh", "-c", script, installation.which("sshd")]
    with subprocess.Popen([*command, *(f"-o{it}" for it in settings)], cwd=folder) as server:
        try:
            eventually(lambda: any("listening" in it.read_text() for it in folder.glob("log")))
            yield port, folder / "config"
        finally:
            server.terminate()


def test_over_ssh(files, card, tmp_path):
    rshim = card(old=True, stall_at=800, stall_seconds=0.5)
    with sshd(tmp_path) as (port, config):
        flags = ["--yes", "--host", f"root@127.0.0.1:{port}", "--ssh-config", config]
        done = flash(files / "bf3", rshim, *flags)
        assert (done.returncode, rshim.received) == (2, None)
        done = flash(files / "bf2", rshim, *flags)
        assert done.returncode == 0, done.stderr
        assert rshim.received == (files / "bf2").read_bytes()
        assert "Accepted publickey" in (tmp_path / "log").read_text()
    done = flash(files / "bf2", rshim, *flags)
    assert done.returncode == 1
    assert f"cannot reach root@127.0.0.1:{port} over SSH" in done.stderr


@pytest.mark.full
def test_by_naming_a_dpu_of_an_inventory_as_a_user_with_sudo(files, tmp_path):
    with Hosts(tmp_path) as hosts:
        left = hosts.add("left", management="10.99.0.11/24")
        # The mock's mount does not reach into this machine. Plain files show what it writes.
        left.put("/srv/rshim1/misc", "DEV_INFO        BlueField-2(Rev 1)\n", 0o600)
        left.put("/srv/rshim1/boot", "", 0o600)
        hosts.boot()
        dpu = {"model": "bluefield2", "rshim": "/srv/rshim1", "fabric": {"address": "10.1.0.1/24"}}
        nodes = {
            "left": {"address": "10.99.0.11", "dpu": dpu},
            "right": {"address": "10.99.0.12", "fabric": {"address": "10.1.0.2/24"}},
        }
        ssh = {"user": "admin", "identity": str(hosts.identity)}
        inventory = tmp_path / "lab.toml"
        inventory.write_text(tomli_w.dumps({"cluster": {}, "ssh": ssh, "nodes": nodes}))
        command = ["bfb", "flash", files / "bf2", "--inventory", inventory, "--yes", "--no-wait"]
        done = hosts.offpath(*command, "--node=right")
        assert "right has no DPU with an rshim; those that do are: left" in done.stderr
        done = hosts.offpath(*command, "--node=Left-DPU")
        assert done.returncode == 0, done.stderr
        assert left.path("/srv/rshim1/boot").read_bytes() == (files / "bf2").read_bytes()
