"""Runs in a host's guest, with the client there and the server on its DPU, or the other way round.

Takes the folder of the puppets, the two guests' addresses on the fabric, the IP:PORT at which
puppets on the DPU reach this program, and the names of scenarios. Prints a line for each.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
import traceback

from differential import ends, puppets
from differential.puppets import RETURNED, Machine, Puppet, Theatre
from differential.scripts import BRIEF_WARM_UP, EVERY, perform

puppets.TIME_LIMIT_S = 30
# TCP's timers follow the round trip, which is long between emulated machines.
ends.LAST_ACK = 2000
#: Rounds without a new frame, after which one that is missing counts as lost.
PATIENCE = 20
#: A broker that never waits may hand a connection back in its warm-up, for longer each time.
MOST_ROUNDS = {"0s": 1000}


class Host(Machine):
    def launch(self, cleanup, command, line):
        """This program runs at idle priority, and its puppets must not."""
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
        super().launch(cleanup, command, line)
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


class FarProcess:
    def __init__(self, machine, pid):
        self._machine, self._pid = machine, pid

    def has_ended(self, within):
        give_up = time.monotonic() + within
        while self._machine.read(f"/proc/{self._pid}/stat").rpartition(") ")[2][:1] not in "Z":
            if time.monotonic() > give_up:
                return False
        return True

    def kill(self):
        self._machine.agent.call("kill", self._pid)


class Dpu(Machine):
    """An agent there acts for this program. Both are at idle priority, so neither has a turn
    while its guest has anything else to do.
    """

    architecture = "aarch64"

    def __init__(self, program, address, door):
        super().__init__(program, address=address)
        self._ip, port = door.split(":")
        self._port, self._missing = int(port), None
        self.agent = Puppet(Theatre([], False).__enter__(), "agent", self)
        self.agent.must("idle")
        self._port, self._frames = 0, None

    def listen(self):
        exchange = socket.create_server((self._ip, self._port))
        exchange.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return exchange, "{}:{}".format(*exchange.getsockname())

    def launch(self, cleanup, command, line):
        script = f"PUPPET_LINE={line} exec {shlex.join(command)}"
        self.agent.must("launch", data=script.encode())

    def process(self, cleanup, pid):
        return FarProcess(self, pid)

    def read(self, file):
        answer = self.agent.call("read_file", data=file.encode(), size=2048, wanted=RETURNED)
        return answer.data.decode()

    def settle(self):
        """The scenarios count on what loopback does: what is sent has arrived by the next call."""

        def frames(text):
            counts = text.partition("fabric:")[2].split()
            return int(counts[1]), int(counts[9])

        for _ in range(PATIENCE):
            while True:
                there = frames(self.read("/proc/net/dev"))
                now = there, frames(Machine.read(self, "/proc/net/dev"))
                if now == self._frames:
                    break
                self._frames = now
            (arrived, sent), (received, left) = now
            if (missing := (left - arrived, sent - received)) == self._missing:
                return
        self._missing = missing


def main(folder, host_ip, dpu_ip, door, *names):
    host, dpu = Host(f"{folder}/host", address=host_ip), Dpu(f"{folder}/dpu", dpu_ip, door)
    for number, name in enumerate(names):
        scenario, machines = EVERY[name], [host, dpu][:: (-1) ** number]
        broker = ["--broker", f"@{scenario.stall}"]

        def carried(broker=broker):
            return json.loads(subprocess.check_output(["offpath-socket", "status", *broker]))

        try:
            host.prefix = dpu.prefix = []
            script, before = perform(scenario.play, machines, False).transcript, carried()
            host.prefix = dpu.prefix = ["offpath-socket", "exec", *broker, "--"]
            most = MOST_ROUNDS.get(scenario.stall, 0)
            fast = perform(scenario.play, machines, False, script, BRIEF_WARM_UP, most)
            moved = carried()["bytes"] - before["bytes"]
            assert scenario.uses_kernel or moved >= fast.received, f"{moved} of {fast.received}"
            print(f"same: {name}", flush=True)
        except Exception:
            print(f"differs: {name}\n{traceback.format_exc(limit=-1)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
