"""Private network namespaces on the target. Each ends with its session, and needs no root."""

from collections.abc import Sequence

from offpath.base.errors import OffpathError
from offpath.targets import Target, Unsupported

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


class Namespace:
    def __init__(self, target: Target, name: str, beside: "Namespace | None" = None) -> None:
        """Only namespaces that were made `beside` one another can be linked."""
        self.target, self.name = target, name
        self._is_root: bool = beside._is_root if beside else is_root(target)
        unshare = ["unshare", "--net"]
        if beside:
            unshare = [*beside.prefix, *unshare]
        elif not self._is_root:
            unshare.append("--map-root-user")
        self.pid: int = target.start(name, [*unshare, "sh", "-c", _HOLD])
        try:
            target.await_output(name, "(ready)")
        except OffpathError as error:
            cause = str(error).splitlines()[-1]
            cure = "run it as root, or allow user namespaces"
            raise Unsupported(f"it needs a network namespace ({cause}); {cure}") from error
        #: Those on which the programs that have been started here are to listen.
        self.ports: set[int] = set()
        self._starting: list[tuple[str, int, Sequence[int]]] = []

    @property
    def path(self) -> str:
        return f"/proc/{self.pid}/ns/net"

    @property
    def prefix(self) -> list[str]:
        """Runs the command that follows it here."""
        user = [] if self._is_root else ["--user", "--preserve-credentials"]
        return ["nsenter", "--target", str(self.pid), "--net", *user, "--"]

    def run(self, command: Sequence[str]) -> str:
        return self.target.run([*self.prefix, *command])

    def start(self, name: str, command: Sequence[str], ports: Sequence[int] = ()) -> int:
        """Returns at once. `settle` waits until it listens on these `ports` of IPv4."""
        pid = self.target.start(name, [*self.prefix, *command])
        self._starting.append((name, pid, ports))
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

    def link(self, other: "Namespace", subnet: int) -> tuple[str, str]:
        """Joins the two with a veth. Returns the address of this one, and that of the other."""
        device, addresses = f"link{subnet}", (f"10.0.{subnet}.1", f"10.0.{subnet}.2")
        peer = ["peer", "name", device, "netns", str(other.pid)]
        self.run(["ip", "link", "add", device, "type", "veth", *peer])
        for side, address in zip((self, other), addresses, strict=True):
            side.run(["ip", "address", "add", f"{address}/24", "dev", device])
            side.run(["ip", "link", "set", device, "up"])
        return addresses

    def fetch(self, url: str, body: str | None = None) -> str:
        """One GET, or a POST of `body`. Anything but success is an error."""
        post = [] if body is None else ["--data-binary", body]
        return self.run(["curl", "-q", "-sS", "--fail", "--noproxy", "*", *post, url])
