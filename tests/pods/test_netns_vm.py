"""hetero-netns between two kernels: an x86 host's and an arm64 DPU's."""

import json
import secrets
import subprocess
from contextlib import closing

import pytest

from harness import ROOT, eventually
from offpath.targets import Place
from offpath.targets.vm.cluster import Cluster, Shape, link_address
from offpath.targets.vm.job import Job
from split_pods import INBOUND, INTERCEPT, OUTBOUND

pytestmark = [pytest.mark.guests, pytest.mark.full, pytest.mark.timeout(400)]

PLACES = Place(0), Place(0, "dpu")
TIME_LIMIT_S = 90
POD, OTHER = "10.42.0.2", "10.42.0.3"
MODULES = (ROOT / "pkgs/heteropod/modules.conf").read_text().splitlines()[1:]
#: Under its bare name, a guest's shell would run BusyBox's.
IP = "/usr/bin/ip"
NETWORK = f"""
set -e
{IP} netns add other
{IP} -n pod link add eth0 type veth peer name eth0 netns other
{IP} -n pod address add {POD}/24 dev eth0; {IP} -n pod link set eth0 up
{IP} -n other address add {OTHER}/24 dev eth0; {IP} -n other link set eth0 up
"""


def inside(namespace, command):
    return f"nsenter -n/run/netns/{namespace} {command}"


class Side:
    def __init__(self, cluster, place, key):
        self.guest, self._logs = cluster.guest(place), cluster.logs
        # nftables takes its checksums from the first, but does not name it as a dependency.
        self.guest.load_modules(["crc32c_generic", "veth", *MODULES])
        self.guest.shell(f"{IP} netns add pod")
        link = f"{link_address(PLACES[1])}:7479"
        command = f"offpath-netns daemon --side {place.side} --link {link} --key-file {key}"
        self.daemon = self.start(f"{command} --grace 1")
        self.ask(f"status --wait {TIME_LIMIT_S}")

    def start(self, command):
        return Job(self.guest, ["sh", "-c", f"exec {command}"], self._logs / secrets.token_hex(4))

    def ask(self, arguments):
        status, output = self.daemon.beside(["offpath-netns", *arguments.split()], 2 * TIME_LIMIT_S)
        assert status == 0, output + self.daemon.output()
        return output

    def await_pair(self, **wanted):
        def is_so():
            return wanted.items() <= json.loads(self.ask("status --json"))["pairs"][0].items()

        eventually(is_so, TIME_LIMIT_S)

    def read(self, namespace, host, port):
        """What a server says to a client that says nothing."""
        return self.guest.attempt(inside(namespace, f"nc {host} {port} </dev/null"))[1].strip()


def test_an_x86_and_an_arm64_namespace_become_one(tmp_path):
    with closing(Cluster(Shape(windows=[[]], extra_memory_mib=0), tmp_path)) as cluster:
        for place in PLACES:
            cluster.guest(place)
        key, proxy = cluster.scratch / "key", cluster.scratch / "proxy"
        key.write_text(secrets.token_hex(32))
        source = ROOT / "tests/pods/original_destination.c"
        subprocess.run(["aarch64-linux-gnu-gcc", "-o", proxy, source], check=True)
        host, dpu = (Side(cluster, place, key) for place in PLACES)
        host.guest.shell(NETWORK)
        host.ask(f"join shop /run/netns/pod --intercept {INTERCEPT}")
        dpu.ask("join shop /run/netns/pod")
        host.ask(f"status shop --wait {TIME_LIMIT_S}")

        host.start(inside("pod", "nc -ll -p 7001 -e uname -m"))
        dpu.start(inside("pod", "nc -ll -p 7002 -e uname -m"))
        for port in (INBOUND, OUTBOUND):
            dpu.start(inside("pod", f"{proxy} {port}"))
        host.await_pair(remote=["tcp/7002", f"tcp/{OUTBOUND}", f"tcp/{INBOUND}"])
        dpu.await_pair(remote=["tcp/7001"])
        assert host.read("pod", "localhost", 7002) == "aarch64"
        assert dpu.read("pod", "localhost", 7001) == "x86_64"
        assert host.read("pod", "::1", 7002) == "aarch64"
        for side, port in ((host, 7002), (dpu, 7001)):
            assert (
                "Address already in use" in side.guest.attempt(inside("pod", f"nc -l -p {port}"))[1]
            )

        assert host.read("other", POD, 7001) == f"{POD}:7001"
        assert host.read("pod", OTHER, 443) == f"{OTHER}:443"

        # BusyBox's nc has no UDP, so the DPU half fetches a file of one block by TFTP.
        word = secrets.token_hex()
        server = (
            "import socket; s = socket.socket(type=socket.SOCK_DGRAM); s.bind(('', 69));"
            f" s.sendto(bytes([0, 3, 0, 1]) + b'{word}', s.recvfrom(99)[1]); s.recv(99)"
        )
        host.start(inside("pod", f'python3 -c "{server}"'))
        dpu.await_pair(remote=["tcp/7001", "udp/69"])
        dpu.guest.shell(inside("pod", "tftp -g -r word -l /tmp/word 127.0.0.1"))
        assert dpu.guest.shell("cat /tmp/word") == word

        dpu.guest.close()
        host.await_pair(state="waiting", remote=[])
        assert "hetero0" not in host.guest.shell(inside("pod", "sh -c 'ip link; nft list ruleset'"))
        assert "refused" in host.read("pod", "localhost", 7002)
