"""QEMU as the testbed holds it, with no guest in it."""

import signal
import socket
from contextlib import ExitStack, closing

import pytest

from offpath.targets import Local
from offpath.targets.vm.qemu import Qemu

pytestmark = pytest.mark.guests


def test_clients_that_come_together_all_wait_for_a_busy_guest(tmp_path):
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-machine", "none"]
    command += ["-netdev", "user,id=outside,restrict=on"]
    with Local(tmp_path) as target, ExitStack() as held:
        qemu = held.enter_context(closing(Qemu("empty", command, [], tmp_path / "console")))
        address = target.reserve_address()
        qemu.forward(address, 80)
        qemu.process.send_signal(signal.SIGSTOP)
        host, port = address.split(":")
        for _ in range(100):
            client = held.enter_context(socket.create_connection((host, int(port)), timeout=5))
            assert client.getpeername() == (host, int(port))
