"""F-Stack with no NIC: each process drives a tap device, whose other end is the kernel's.

The devices, and all that an experiment starts beside them, live in a network namespace of its own.
"""

import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from offpath import installation
from offpath.apps import Manifest
from offpath.base.errors import OffpathError
from offpath.lab import servers
from offpath.targets import Local, Service, Target
from offpath.targets.target import PROBE

CLONE_NEWNET = 0x40000000
HTTP_PORT = 8080
#: Is given a series' name and its service.
WarmUp = Callable[[str, Service], None]

# F-Stack's file cannot name a virtual device, but it passes its list of PCI devices to DPDK, which
# takes one there. The second entry is nobody's address, and keeps DPDK off every real device.
_CONFIG = """\
[dpdk]
lcore_mask={mask:x}
channel=4
numa_on=0
no_huge=1
memory=256
file_prefix={prefix}
pci_whitelist=net_tap0,ffff:ff:1f.7
port_list=0
pkt_tx_delay=0
idle_sleep={idle_sleep_us}

[port0]
addr={subnet}.2
netmask=255.255.255.0
broadcast={subnet}.255
gateway={subnet}.1

[freebsd.boot]
hz=100
fd_reserve=1024
kern.ipc.maxsockets=262144
kern.ncallout=262144
net.inet.tcp.syncache.hashsize=4096
net.inet.tcp.tcbhashsize=65536

[freebsd.sysctl]
kern.ipc.somaxconn=32768
net.inet.tcp.fast_finwait2_recycle=1
net.inet.tcp.msl=2000
"""


def _ip(*words: str) -> str:
    command = ["ip", *words]
    done = subprocess.run(
        command, env=installation.environment(), capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        raise OffpathError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


@dataclass(frozen=True)
class Tap:
    """The device of one F-Stack process, on a subnet of the range for benchmarks (RFC 2544)."""

    number: int
    prefix: str = field(default_factory=lambda: f"offpath-{secrets.token_hex(6)}")

    @property
    def subnet(self) -> str:
        return f"198.18.{self.number}"

    @property
    def address(self) -> str:
        """Where the process on F-Stack listens."""
        return f"{self.subnet}.2:{HTTP_PORT}"

    @property
    def kernel_host(self) -> str:
        return f"{self.subnet}.1"

    def config(self, idle_sleep_us: int = 0) -> str:
        """The text of F-Stack's `config.ini`. It takes the last of this process's cores."""
        mask = 1 << max(os.sched_getaffinity(0))
        return _CONFIG.format(
            mask=mask, prefix=self.prefix, subnet=self.subnet, idle_sleep_us=idle_sleep_us
        )

    def plug(self) -> None:
        """Sets up the kernel's end, once the process has made its device."""
        [name] = [
            link["ifname"]
            for link in json.loads(_ip("-json", "link", "show"))
            if link["ifname"].startswith("dtap") and "ifalias" not in link
        ]
        # DPDK gives both ends one MAC address, and FreeBSD ignores ARP from its own.
        mac = f"02:00:00:00:00:{self.number:02x}"
        _ip("link", "set", name, "address", mac, "alias", self.prefix, "up")
        _ip("address", "add", f"{self.kernel_host}/24", "dev", name)

    def clean_up(self) -> None:
        """DPDK leaves its folder behind unless its process ends by itself."""
        runtime = os.environ.get("RUNTIME_DIRECTORY", "/var/run")
        shutil.rmtree(f"{runtime}/dpdk/container-{self.prefix}", ignore_errors=True)


@contextmanager
def _private_network() -> Iterator[None]:
    """Puts this thread, and so all that it starts, in a new namespace with only loopback."""
    libc = ctypes.CDLL(None, use_errno=True)
    with Path("/proc/thread-self/ns/net").open() as home:
        if libc.unshare(CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            _ip("link", "set", "lo", "up")
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)


def _nginx() -> Path:
    """Where F-Stack's guide installs it."""
    return Path(os.environ.get("FSTACK_DIR") or "/usr/local").absolute() / "nginx_fstack/sbin/nginx"


def with_config(manifest: Manifest, config: str) -> Manifest:
    return {**manifest, "gateway": {**manifest.get("gateway", {}), "fstack": {"config": config}}}


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


class Rig(ExitStack):
    """Starts processes on F-Stack, unless there is an `obstacle`. Enter it before anything starts.

    Each polls a whole core, so only the one whose `turn` it is runs.
    """

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.obstacle = self._find_obstacle()
        #: By URL.
        self._pollers: dict[str, list[int]] = {}

    def __enter__(self) -> Self:
        if not self.obstacle:
            try:
                self.enter_context(_private_network())
            except OSError as error:
                self.obstacle = f"F-Stack's virtual device needs a network namespace: {error}"
        return self

    def _probe(self) -> str | None:
        """Why the ingress's gateway cannot use F-Stack."""
        reason: str | None = json.loads(self.target.run(PROBE, place=self.target.ingress))["fstack"]
        return reason

    def _find_obstacle(self) -> str | None:
        if not isinstance(self.target, Local):
            return "F-Stack is set up only on the local target and on an inventory"
        if reason := self._probe():
            return reason
        if not os.access(_nginx(), os.X_OK):
            return f"F-Stack's nginx is not at {_nginx()}; install it there, or set FSTACK_DIR"
        if os.geteuid() != 0 or not os.access("/dev/net/tun", os.W_OK) or not self.target.has("ip"):
            return "F-Stack's virtual device needs root, /dev/net/tun and iproute2"
        return None

    def warm_up(self, services: Mapping[str, Service], how: WarmUp) -> None:
        """Call it before the first `turn`."""
        for series, service in services.items():
            how(series, self.turn(service))

    def turn(self, service: Service) -> Service:
        """Pauses every process on F-Stack but that of `service`, which need have none."""
        for url, pids in self._pollers.items():
            for pid in pids:
                _signal(pid, signal.SIGCONT if url == service.url else signal.SIGSTOP)
        return service

    def deploy_behind(self, name: str, manifest: Manifest) -> Service:
        """An app on the kernel's sockets that a proxy on F-Stack can reach too."""
        if self.obstacle:
            return self.target.deploy_on_hosts(name, manifest)
        return self._deploy(name, manifest, "0.0.0.0:0")

    def gateway(self, name: str, manifest: Manifest) -> Service:
        """An app whose gateway runs on F-Stack."""
        tap, config = self._new_tap(name)
        service = self._deploy(name, with_config(manifest, config), tap.address)
        # A supervisor that ran on would replace its paused gateway.
        return self._connect(tap, service, [*service.pids["gateway"], *service.pids["supervisor"]])

    def behind_nginx(self, name: str, service: Service) -> Service:
        """F-Stack's nginx, with both its sides on F-Stack. `service` must listen on 0.0.0.0."""
        tap, config = self._new_tap(name)
        upstream = f"{tap.kernel_host}:{service.address.rpartition(':')[2]}"
        proxy = self._start_nginx(name, str(_nginx()), config, tap.address, upstream)
        return service.behind(self._connect(tap, proxy, list(proxy.pids["proxy"])))

    def _start_nginx(self, name: str, program: str, config: str, listen: str, to: str) -> Service:
        text = f'fstack_conf "{config}";\n{servers.proxy_config(name, listen, to)}'
        command = ["stdbuf", "--output=L", *servers.nginx_command(self.target, name, text, program)]
        pid = self.target.start(name, command, place=self.target.ingress)
        self.target.await_output(name, r"(Successed to register) dpdk interface")
        return Service(f"http://{listen}", {"proxy": [pid]})

    def _deploy(self, name: str, manifest: Manifest, listen: str) -> Service:
        assert isinstance(self.target, Local)
        return self.target.deploy(name, manifest, listen)

    def _new_tap(self, name: str) -> tuple[Tap, str]:
        self.turn(Service(""))
        tap = Tap(len(self._pollers))
        self.callback(tap.clean_up)
        return tap, self.target.write(f"{name}.ini", tap.config())

    def _connect(self, tap: Tap, service: Service, pollers: list[int]) -> Service:
        self._pollers[service.url] = pollers
        # A stopped process would not hear that it is to end.
        for pid in pollers:
            self.callback(_signal, pid, signal.SIGCONT)
        tap.plug()
        return service
