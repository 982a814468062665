"""How fast DPDK's own testpmd forwards over a memif, with nothing of Offpath's at either end."""

import os
import time
from collections.abc import Sequence

from offpath.base.errors import OffpathError
from offpath.targets import Target

PROGRAM = "dpdk-testpmd"
BURST = 32
_ENVIRONMENT = "--no-pci --no-huge --no-shconf -m 64 --no-telemetry"
_DRIVERS = "-d librte_net_memif.so -d librte_mempool_ring.so"
_FORWARDING = "--interactive --port-topology loop --total-num-mbufs 4096 --no-lsc-interrupt"
#: Its first argument is the pipe that commands come by. Open for writing too, that never ends.
_CONSOLE = 'rm -f "$0" && mkfifo "$0" && exec stdbuf --output=L "$@" <>"$0"'


def _start(target: Target, role: str, cpu: int, options: Sequence[str]) -> None:
    folder = target.run(["pwd"]).strip()
    device = f"net_memif0,role={role},socket-abstract=no,socket={folder}/testpmd.sock"
    command = [PROGRAM, "--lcores", f"0@{cpu},1@{cpu}", *f"{_ENVIRONMENT} {_DRIVERS}".split()]
    command += ["--vdev", device, "--", *_FORWARDING.split(), *options]
    target.start(f"testpmd-{role}", ["sh", "-c", _CONSOLE, f"{role}.pipe", *command])
    target.await_output(f"testpmd-{role}", "(testpmd>)")


def _tell(target: Target, role: str, *commands: str) -> None:
    target.run(["sh", "-c", 'printf "%s\\n" "$@" 1<>"$0"', f"{role}.pipe", *commands])


def forwarding_rate(target: Target, size: int, in_flight: int, seconds: float) -> float:
    """Frames of `size` bytes a second through one of two that send each other all they get."""
    first, *_, last = sorted(os.sched_getaffinity(0)) * 2
    _start(target, "server", last, ["--disable-link-check"])
    _start(target, "client", first, ["--txpkts", str(size)])
    _tell(target, "server", "start")
    target.await_output("testpmd-server", "(io packet forwarding)")
    # The server has no buffer to send in until the client has tried to receive.
    _tell(target, "client", "start", "stop", f"start tx_first {in_flight // BURST}")
    target.await_output("testpmd-client", r"(?s)Done\..*(io packet forwarding)")
    for pause in (seconds / 4, seconds):
        time.sleep(pause)
        _tell(target, "server", "show port stats 0")
    rate = float(target.await_output("testpmd-server", r"(?s)Tx-pps.*Tx-pps: +(\d+) "))
    # One that still forwards when its peer leaves crashes, as its rings are unmapped under it.
    _tell(target, "server", "stop")
    target.await_output("testpmd-server", "(Forward statistics)")
    for role in ("client", "server"):
        _tell(target, role, "quit")
        target.await_output(f"testpmd-{role}", "(Bye)")
        target.stop(f"testpmd-{role}")
    if not rate:
        raise OffpathError(f"testpmd forwarded nothing; see its logs in {target.logs}")
    return rate
