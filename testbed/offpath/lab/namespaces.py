"""Private network namespaces on the target. Each ends with its session, and needs no root."""

import secrets
from collections.abc import Sequence

from offpath.base.errors import OffpathError
from offpath.lab.worker import interface_to, ip_of
from offpath.targets import Target, Unsupported
from offpath.targets.target import own_pid

NEEDS = ["unshare", "nsenter", "ip"]
_HOLD = "ip link set lo up && echo ready && exec sleep infinity"
#: Takes a process and ports in hexadecimal. 0A is the state LISTEN.
_AWAIT = """\
process=$1; shift
for port; do
  until grep -q ":$port 00000000:0000 0A" /proc/net/tcp; do
    test -e /proc/$process/exe || exit 1
    sleep 0.02
  done
done"""


def is_root(target: Target) -> bool:
    return target.run(["id", "-u"]).strip() == "0"


class Network:
    """A machine's own network namespace."""

    def __init__(self, target: Target) -> None:
        self.target = target
        #: Runs the command that follows it here.
        self.prefix: list[str] = []
        #: Those on which the programs that have been started here are to listen.
        self.ports: set[int] = set()
        self._starting: list[tuple[str, int, Sequence[int]]] = []

    def run(self, command: Sequence[str]) -> str:
        return self.target.run([*self.prefix, *command])

    def start(self, name: str, command: Sequence[str], ports: Sequence[int] = ()) -> int:
        """Returns at once. `settle` waits until it listens on these `ports` of IPv4."""
        pid = self.target.start(name, [*self.prefix, *command])
        self._starting.append((name, own_pid(pid), ports))
        self.ports.update(ports)
        return pid

    def settle(self) -> None:
        while self._starting:
            name, pid, ports = self._starting.pop()
            try:
                self.run(["sh", "-c", _AWAIT, "sh", str(pid), *(f"{it:04X}" for it in ports)])
            except OffpathError as error:
                said = self.target.await_output(name, r"(?s)(.{0,2000})\Z").strip()
                raise OffpathError(f"{name} does not listen; its last output:\n{said}") from error

    def fetch(self, url: str, body: str | None = None) -> str:
        """One GET, or a POST of `body`. Anything but success is an error."""
        post = [] if body is None else ["--data-binary", body]
        return self.run(["curl", "-q", "-sS", "--fail", "--noproxy", "*", *post, url])


class Namespace(Network):
    def __init__(self, target: Target, name: str, beside: "Namespace | None" = None) -> None:
        """Without root, only namespaces that were made `beside` one another can be linked."""
        super().__init__(target)
        self.name = name
        self._is_root: bool = beside._is_root if beside else is_root(target)
        unshare = ["unshare", "--net"]
        if beside:
            unshare = [*beside.prefix, *unshare]
        elif not self._is_root:
            unshare.append("--map-root-user")
        self.pid: int = own_pid(target.start(name, [*unshare, "sh", "-c", _HOLD]))
        try:
            target.await_output(name, "(ready)")
        except OffpathError as error:
            cause = str(error).splitlines()[-1]
            cure = "run it as root, or allow user namespaces"
            raise Unsupported(f"it needs a network namespace ({cause}); {cure}") from error
        user = [] if self._is_root else ["--user", "--preserve-credentials"]
        self.prefix = ["nsenter", "--target", str(self.pid), "--net", *user, "--"]

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    def link(self, other: "Namespace", subnet: int) -> tuple[str, str]:
        """Joins the two with a veth, or with VXLAN between machines, as a cluster joins pods.

        Returns the address of this one, and that of the other.
        """
        device, network = f"link{subnet}", f"10.{subnet >> 8}.{subnet & 255}"
        if self.target is other.target:
            peer = ["peer", "name", device, "netns", str(other.pid)]
            self.run(["ip", "link", "add", device, "type", "veth", *peer])
        else:
            port = self.target.reserve_address().rpartition(":")[2]
            tunnel = ["type", "vxlan", "id", str(secrets.randbits(24)), "dstport", port]
            for near, far in (self, other), (other, self):
                ends = ["local", ip_of(near.target), "remote", ip_of(far.target)]
                ends += ["dev", interface_to(near.target, far.target)]
                near.target.run(
                    ["ip", "link", "add", device, "netns", str(near.pid), *tunnel, *ends]
                )
        addresses, script = (
            (f"{network}.1", f"{network}.2"),
            'ip address add "$1" dev "$0" && ip link set "$0" up',
        )
        for side, address in zip((self, other), addresses, strict=True):
            side.run(["sh", "-c", script, device, f"{address}/24"])
        return addresses
