"""Machines for tests: stock Debian with systemd and sshd, each in namespaces of its own.

    with Hosts(folder) as hosts:
        hosts.add("one", management="10.99.0.11/24")
        hosts.boot()
        hosts.offpath("deploy", ...)

Their networks exist only inside a further namespace, in which `offpath` runs too. So nothing that a
test does reaches this machine's files, settings or networks.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import ROOT, eventually

SYSTEM = ROOT / "target/hosts/root"
OWN_ADDRESS = "10.99.0.1/24"
DIE_WITH_US = ["setpriv", "--pdeathsig", "KILL", "--"]
#: They cost CPU time, or concern the whole kernel.
MASKED = ["apt-daily.timer", "apt-daily-upgrade.timer", "getty.target", "systemd-logind.service"]


def _namespace(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def _own_cgroup():
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    top = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
    return Path(top + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


class Network:
    """A network namespace."""

    def __init__(self, cleanup):
        self._holder = subprocess.Popen([*DIE_WITH_US, "unshare", "--net", "sleep", "infinity"])
        cleanup.callback(self._holder.wait)
        cleanup.callback(self._holder.kill)
        self.pid = self._holder.pid
        eventually(lambda: _namespace(self.pid) != _namespace("self"))
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run(
            [*self.enter, "ip", "-batch", "-"], input="\n".join(commands).encode(), check=True
        )


class Host:
    def __init__(self, folder, cleanup):
        self.name, self.folder, self.network = folder.name, folder, Network(cleanup)
        self._cgroup = _own_cgroup() / f"offpath-test-{os.getpid()}-{self.name}"
        self._process = None
        cleanup.callback(self.power_off)

    def put(self, path, text, mode=0o644):
        """A file that it has whenever it boots."""
        file = self.folder / "files" / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(mode)

    def power_on(self):
        """It keeps nothing from an earlier boot, like a machine that runs from RAM."""
        self._cgroup.mkdir()
        join = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', self._cgroup]
        unshare = ["unshare", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--kill-child"]
        boot = [ROOT / "tests/support/boot-host.sh", SYSTEM, self.folder, self.name]
        command = [*DIE_WITH_US, *join, *self.network.enter, *unshare, *boot]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    def await_boot(self):
        def is_up():
            assert self._process.poll() is None, f"{self.name} did not boot"
            children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")
            self.pid = children.read_text().strip()
            return self.pid and Path(f"/proc/{self.pid}/root/run/sshd.pid").exists()

        eventually(is_up, 60)

    def power_off(self):
        if not self._process:
            return
        self._process.kill()
        self._process.wait()
        self._process = None
        eventually(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            Path(folder).rmdir()

    def path(self, path):
        """One of its files, as seen from here."""
        return Path(f"/proc/{self.pid}/root{path}")

    def shell(self, script, check=True):
        command = ["nsenter", "--all", f"--target={self.pid}", "/bin/sh", "-c", script]
        environment = {"PATH": "/usr/sbin:/usr/bin"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout.strip()

    def commands(self):
        """Those of all its processes."""
        found = []
        for process in self.path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                found.append((process / "cmdline").read_text().replace("\0", " ").strip())
        return found


class Hosts(ExitStack):
    def __init__(self, folder):
        super().__init__()
        assert SYSTEM.is_dir(), "run ci/setup hosts"
        self.folder, self.all = folder, {}
        #: Logs in to each of them, as root or as admin, who has sudo.
        self.identity = folder / "identity"
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.identity], check=True
        )
        self.environment = {
            **os.environ,
            "XDG_STATE_HOME": str(folder / "state"),
            "OFFPATH_STATE_DIR": str(folder / "up"),
            "OFFPATH_DASHBOARD_DIR": str(folder / "dashboard"),
        }
        self.outside, self._switches = Network(self), set()
        self._switch("management")
        self.outside.ip(f"address add {OWN_ADDRESS} dev management")

    def __getitem__(self, name):
        return self.all[name]

    def _switch(self, name):
        if name not in self._switches:
            self.outside.ip(f"link add {name} type bridge", f"link set {name} up")
            self._switches.add(name)

    def add(self, name, **ports):
        """Each port is on the switch of its name, with that address, or down if it has none."""
        host = self.all[name] = Host(self.folder / name, self)
        for port, address in ports.items():
            self._switch(port)
            cable = self.cable(name, port)
            self.outside.ip(
                f"link add {cable} type veth peer name {port} netns {host.network.pid}",
                f"link set {cable} master {port} up",
            )
            if address:
                host.network.ip(f"address add {address} dev {port}", f"link set {port} up")
        key = self.identity.with_suffix(".pub").read_text()
        host.put("/etc/ssh/keys", key)
        host.put("/etc/ssh/sshd_config.d/test.conf", "AuthorizedKeysFile /etc/ssh/keys\n")
        host.put("/etc/sudoers.d/admin", "admin ALL=(ALL) NOPASSWD: ALL\n", 0o440)
        host.put("/etc/sysusers.d/admin.conf", "u admin - - /tmp /bin/sh\n")
        for unit in MASKED:
            host.put(f"/etc/systemd/system/{unit}", "")
        return host

    def cable(self, name, port):
        """The switch's end."""
        return f"{list(self.all).index(name)}-{port}"[:15]

    def boot(self):
        for step in (Host.power_on, Host.await_boot):
            for host in self.all.values():
                step(host)

    def start(self, *arguments, **options):
        command = [*self.outside.enter, sys.executable, "-m", "offpath", *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment, text=True, **options)

    def offpath(self, *arguments):
        with self.start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            try:
                output = process.communicate()
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, *output)
