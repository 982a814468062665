"""Test hosts in the shape of NADINO's cluster: two workers with DPUs, an ingress and a client."""

import fcntl
import os
import re
import shutil
import subprocess

import tomli_w

from hosts import Hosts
from offpath.provision.image import payload

WINDOW = 160 << 20
#: Neither Jinja, a shell nor ssh may make anything of it.
ODD_NAME = "my {{ 6 * 7 }} $(id) 100%h 'lab'"
NETPLAN = "network: {version: 2, ethernets: {fabric: {renderer: networkd, dhcp4: true}}}\n"


def port(interface, address):
    return {"interface": interface, "address": f"{address}/24"}


class Cluster(Hosts):
    def __init__(self, folder):
        super().__init__(folder)
        self.home = folder / ODD_NAME
        (self.home / "app").mkdir(parents=True)
        shutil.copy(self.identity, self.home / "app/identity")
        self.nodes = {}
        for n in (1, 2):
            self._add_worker(n)
        for name, n in {"ingress": 13, "client": 14}.items():
            self.add(name, management=f"10.99.0.{n}/24", fabric=None, external=None)
            external = port("external", f"10.99.2.{n}")
            self.nodes[name] = {"roles": [name], "address": f"10.99.0.{n}", "external": external}
        self.nodes["ingress"]["fabric"] = port("fabric", "10.99.1.13") | {"mtu": 1400}
        self.nodes["client"] |= {"roles": ["client", "control"], "ssh_user": "admin"}
        self._make_like_cloudlab(self["worker2"])
        self.boot()

    @staticmethod
    def _make_like_cloudlab(host):
        """With Python 3.10, netplan on the fabric's port, and another RDMA NIC before the card."""
        (programs := host.folder / "files/usr/local/bin").mkdir(parents=True)
        (programs / "python3").symlink_to("/opt/python3.10/bin/python3")
        host.put("/etc/netplan/60-mlnx.yaml", NETPLAN, 0o600)
        for device, ip in {"mlx5_0": "0a63:000c", "mlx5_2": "0a63:010c"}.items():
            port = {"state": "4: ACTIVE", "gids/0": f"::ffff:{ip}", "gid_attrs/types/0": "RoCE v2"}
            for name, text in port.items():
                host.put(f"/classes/infiniband/{device}/ports/1/{name}", text)

    def _add_worker(self, n):
        link, window = f"link{n}", os.memfd_create("window", os.MFD_ALLOW_SEALING)
        self.callback(os.close, window)
        os.ftruncate(window, WINDOW)
        fcntl.fcntl(window, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.add(f"worker{n}", management=f"10.99.0.1{n}/24", fabric=None, **{link: None})
        direct = {"management": "10.99.0.22/24"} if n == 2 else {}
        dpu = self.add(f"worker{n}-dpu", fabric=None, **{link: "192.168.100.2/30"}, **direct)
        payload.stage("amd64", dpu.folder / "files")
        dpu.put("/etc/offpath/flavour", "debian\n")
        dpu.put("/etc/hostname", "image\n")
        self.nodes[f"worker{n}"] = {
            "address": f"10.99.0.1{n}",
            "hugepages": "64 MiB" if n == 1 else 0,
            "fabric": port("fabric", f"10.99.1.1{n}") | {"mtu": 1400},
            "dpu": {
                "model": "virtual",
                "fabric": port("fabric", f"10.99.1.2{n}") | {"mtu": 1400},
                "link": {"interface": link},
                "windows": [f"/outside/{os.getpid()}/fd/{window}"],
                **({"address": "10.99.0.22"} if direct else {}),
            },
        }

    def open_window(self, name):
        """To the user of that worker's part, as udev does with a devdax device."""
        windows = self.nodes[name]["dpu"]["windows"]
        window = int(windows[0].rpartition("/")[2])
        user, group = (int(self[name].shell(f"id {it} offpath")) for it in ("-u", "-g"))
        holder = subprocess.Popen(["sleep", "inf"], pass_fds=[window], user=user, group=group)
        self.enter_context(holder)
        self.callback(holder.kill)
        windows[0] = f"/outside/{holder.pid}/fd/{window}"

    def inventory(self, nodes=None, **cluster):
        nodes = nodes or self.nodes
        ssh = {"identity": "app/identity", "config": "/dev/null"}
        tables = {"cluster": {"name": "test", **cluster}, "ssh": ssh, "nodes": nodes}
        (self.home / "inventory.toml").write_text(tomli_w.dumps(tables))
        return self.home / "inventory.toml"

    def changed(self, name, **keys):
        return self.nodes | {name: self.nodes[name] | keys}

    def with_app(self):
        """The service's user cannot open the test's windows, so its engines are on the hosts."""
        return self.inventory(app="app/probe.toml", engines="host")

    def deploy(self, inventory, *options):
        """Returns how many tasks changed each machine."""
        done = self.offpath("deploy", inventory, *options)
        assert done.returncode == 0, done.stderr
        self.last = done
        recap = re.findall(r"^(\S+) +: ok=\d+ +changed=(\d+)", done.stderr, re.MULTILINE)
        return {name: int(count) for name, count in recap}

    def get(self, url, machine="client"):
        code = f"import urllib.request as r; print(r.urlopen('{url}', timeout=50).read().decode())"
        return self[machine].shell(f'python3 -c "{code}"')

    def leftovers(self):
        """Whatever a session has left on the machines."""
        found = [
            (name, command)
            for name, host in self.all.items()
            for command in host.commands()
            if re.search("offpath|nginx|wrk|python", command)
        ]
        return found + [
            it for host in self.all.values() for it in host.path("/tmp").glob("offpath*")
        ]
