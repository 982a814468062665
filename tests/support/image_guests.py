"""A worker and its virtual DPU, wired as in the vm target, that boot the Debian images."""

import http.client
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing

import tomli_w

from harness import ROOT, offpath
from offpath.base.inventory import Inventory
from offpath.base.processes import tail
from offpath.base.ssh import Login
from offpath.targets.vm import switch
from offpath.targets.vm.cluster import OUTSIDE_ADDRESS
from offpath.targets.vm.hardware import Board, Nic
from offpath.targets.vm.qemu import Qemu
from offpath.targets.vm.windows import MIB, Window

TIME_LIMIT_S = 600
FIRMWARE = ROOT / "target/tools/root/usr/share/OVMF"
#: What a card's end of the link has from the factory.
TMFIFO_MAC = "00:1a:ca:ff:ff:01"
#: systemd's progress and warnings go to the console, and it is patient with a busy machine.
VERBOSE = (
    "loglevel=5 printk.devkmsg=on systemd.log_target=kmsg systemd.show_status=1"
    " systemd.log_color=0 systemd.status_unit_format=name"
    f" systemd.default_timeout_start_sec={TIME_LIMIT_S}"
)
HUGEPAGES = 8
FABRIC = {
    "worker1": {"interface": "enp0s1", "address": "10.1.0.2/24"},
    "worker1-dpu": {"interface": "enp0s1", "address": "10.1.0.3/24"},
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()


def write_inventory(folder, ssh_port=22):
    """With a key pair beside it. Interfaces are named after their slots."""
    if not (folder / "id").exists():
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "id"], check=True
        )
    keys = [(folder / "id.pub").read_text().strip()]
    dpu = {
        "model": "virtual",
        "fabric": FABRIC["worker1-dpu"],
        "link": {"interface": "enp0s2"},
        "windows": ["/dev/dax0.0"],
    }
    worker = {
        "roles": ["worker", "ingress"],
        "address": "127.0.0.1",
        "ssh_port": ssh_port,
        "hugepages": f"{2 * HUGEPAGES} MiB",
        "fabric": FABRIC["worker1"],
        "dpu": dpu,
    }
    tables = {
        "cluster": {"name": "images", "fabric": "verbs"},
        "ssh": {"keys": keys, "identity": "id", "config": "/dev/null"},
        "nodes": {"worker1": worker},
    }
    (folder / "lab.toml").write_text(tomli_w.dumps(tables))
    return folder / "lab.toml"


def network(interface, address):
    return f"[Match]\nName={interface}\n[Network]\nAddress={address}\n"


class Machine(Qemu):
    def console(self):
        text = self._console.read_text(errors="replace").replace("\r", "")
        return re.sub(r"\x1b\[[0-9;?=]*[A-Za-z]", "", text)

    def await_console(self, text):
        give_up = time.monotonic() + TIME_LIMIT_S
        while text not in self.console():
            self.check()
            assert time.monotonic() < give_up, f"no {text!r} after:\n{tail(self._console)}"
            time.sleep(0.5)

    def await_boot(self):
        self.await_console("Reached target multi-user.target")

    def complaints(self):
        """Once it has powered off by itself."""
        assert self.process.wait(TIME_LIMIT_S) == 0
        console = self.console()
        assert "reboot: Power down" in console
        last_words = console[console.index("Stopped target multi-user.target") :]
        return re.findall(r"(?i).*(?:fail|timed out|killing|could not|unable|busy).*", last_words)


class Lab(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._ssh, self._http = free_address(), free_address()
        self.inventory = write_inventory(folder, self._ssh[1])
        window = self.enter_context(closing(Window(0, 64 * MIB)))
        fabric, link = ([self.enter_context(end) for end in switch.cable()] for _ in range(2))
        nics = [
            Nic("fabric", "52:54:00:01:00:02", "", fabric[0]),
            Nic("link", "52:54:00:02:00:02", "", link[0]),
            Nic("outside", "52:54:00:03:00:02", "", None),
        ]
        self.host = Board(architecture="amd64", memory_mib=2048, nics=nics, windows=[window])
        nics = [
            Nic("fabric", "52:54:00:01:00:03", "", fabric[1]),
            Nic("link", TMFIFO_MAC, "", link[1]),
        ]
        self.card = Board(architecture="arm64", memory_mib=2048, nics=nics, windows=[window])

    def _start(self, name, board, *arguments):
        console = self.folder / f"{name}.log"
        console.unlink(missing_ok=True)
        command = [*board.command(self.folder), *map(str, arguments)]
        return self.enter_context(closing(Machine(name, command, board.fds, console)))

    def _start_worker(self, *arguments):
        """Through UEFI, and with its management cable pulled."""
        variables = shutil.copy(FIRMWARE / "OVMF_VARS_4M.fd", self.folder)
        flash = ["-drive", f"if=pflash,format=raw,readonly=on,file={FIRMWARE}/OVMF_CODE_4M.fd"]
        flash += ["-drive", f"if=pflash,format=raw,file={variables}"]
        self.worker = self._start("worker1", self.host, *flash, *arguments)
        self.worker.set_link("outside", False)
        self.worker.forward("{}:{}".format(*self._ssh), 22)
        self.worker.forward("{}:{}".format(*self._http), 8080)

    def boot_disk(self, disk):
        drive = f"if=none,id=disk,format=raw,cache=unsafe,file={disk}"
        self._start_worker("-drive", drive, "-device", "nvme,drive=disk,serial=1,bootindex=0")

    def boot_dpu(self, folder):
        self.dpu = self._start(
            "worker1-dpu", self.card, *self._linux(folder, self.card.kernel_options)
        )

    @staticmethod
    def _linux(folder, options):
        cmdline = f"{options} {(folder / 'cmdline').read_text().strip()}"
        return ["-kernel", folder / "kernel", "-initrd", folder / "initrd", "-append", cmdline]

    def plug_in(self):
        self.worker.set_link("outside", True)
        give_up = time.monotonic() + TIME_LIMIT_S
        while True:
            with socket.create_connection(self._ssh, timeout=5) as connection:
                try:
                    if connection.recv(4) == b"SSH-":
                        return
                except OSError:
                    pass
            assert time.monotonic() < give_up, "the worker does not answer"
            time.sleep(1)

    def login(self, name):
        inventory = Inventory(self.inventory)
        return Login(inventory, inventory.machines[name])

    def run(self, name, script):
        login = self.login(name)
        done = login.run(login.as_root(["sh", "-ec", script]))
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def hand_over(self, name, app, key):
        """All that the units need of `offpath deploy`, which takes an emulated machine minutes."""
        files = {f"/var/lib/offpath/app/{it.name}": it.read_text() for it in app.parent.iterdir()}
        files |= {
            "/etc/systemd/network/10-offpath-fabric.network": network(**FABRIC[name]),
            "/etc/offpath/inventory.toml": self.inventory.read_text(),
            "/etc/offpath/machine": name,
        }
        if name == "worker1":
            files["/etc/offpath/address.env"] = f"OFFPATH_ADDRESS={OUTSIDE_ADDRESS}"
        writes = [f"printf %s {shlex.quote(text)} >{path}" for path, text in files.items()]
        secret = f"(umask 77; cd /etc/offpath/secrets; echo {key} >new; mv new cluster-key)"
        script = ["mkdir -p /var/lib/offpath/app", *writes, "networkctl reload", secret]
        self.run(name, "\n".join(script))

    def deploy(self, app):
        done = offpath("deploy", self.inventory, "--app", app)
        assert done.returncode == 0, done.stdout + done.stderr

    def request(self, path, body=None):
        with closing(http.client.HTTPConnection(*self._http, timeout=TIME_LIMIT_S)) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read()
