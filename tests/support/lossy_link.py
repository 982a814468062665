"""A link that loses and reorders IP packets, in a network namespace of its own."""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

from offpath import installation

#: What is sent to a port of FAR crosses the link, and arrives at that port of NEAR.
NEAR, FAR = "10.77.0.1", "10.77.0.2"
CLONE_NEWNET, TUNSETIFF, TUN_WITHOUT_INFO = 0x40000000, 0x400454CA, 0x1001


def _reflect(tun, stop, rate, fates):
    chance, held = random.Random(1), []
    while not stop.is_set():
        packets, held = held, []
        if select.select([tun], [], [], 0.005)[0]:
            packet = os.read(tun, 1 << 16)
            fate = chance.choices(["lost", "late", "passed"], [rate, rate, 1 - 2 * rate])[0]
            fates[fate] += 1
            if fate == "late":
                held = [packet]
            elif fate == "passed":
                packets.insert(0, packet)
        for packet in (it for it in packets if it[0] >> 4 == 4):
            # Swapping the two addresses leaves every checksum right.
            os.write(tun, packet[:12] + packet[16:20] + packet[12:16] + packet[20:])


@contextmanager
def lossy_link(rate):
    """Moves this thread and all that it starts into the namespace. Gives the packets' fates."""
    libc, fates, stop = ctypes.CDLL(None), Counter(), threading.Event()
    with ExitStack() as cleanup:
        home = cleanup.enter_context(open("/proc/thread-self/ns/net"))  # noqa: PTH123
        assert libc.unshare(CLONE_NEWNET) == 0, "a network namespace needs root"
        cleanup.callback(libc.setns, home.fileno(), CLONE_NEWNET)
        tun = os.open("/dev/net/tun", os.O_RDWR)
        cleanup.callback(os.close, tun)
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"lossy", TUN_WITHOUT_INFO))
        commands = f"""link set lo up
            address add {NEAR}/32 dev lossy
            link set lossy up
            route add {FAR}/32 dev lossy rto_min 20ms"""
        subprocess.run(
            [installation.which("ip"), "-batch", "-"], input=commands.encode(), check=True
        )
        thread = threading.Thread(target=_reflect, args=[tun, stop, rate, fates])
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(stop.set)
        yield fates
