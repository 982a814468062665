"""The test's side of the line to each puppet, and the transcript of a scenario."""

import errno
import hashlib
import os
import platform
import select
import signal
import socket
import struct
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from offpath import installation

ORDER, REPORT = struct.Struct("24s4i4i"), struct.Struct("3i")
#: For `wanted`: as many bytes as the call returns.
RETURNED = -1
TIME_LIMIT_S = 10
#: Longer than a library polls before it sleeps.
FALL_ASLEEP_S = 0.005
CONTEXT_LINES = 25


def build(folder, compiler="cc", name="puppet"):
    sources, program = sorted(Path(__file__).parent.glob("*.c")), folder / name
    flags = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Werror", "-U_FORTIFY_SOURCE", "-pthread"]
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)
    return program


def digest(data):
    if len(data) <= 16:
        return repr(bytes(data))
    return f"{len(data)} bytes, SHA-1 {hashlib.sha1(data).hexdigest()[:12]}"


@dataclass(frozen=True)
class Answer:
    result: int
    #: The name of errno, if the call failed.
    error: str | None
    data: bytes

    def __str__(self):
        return self.error or str(self.result)


class Process:
    def __init__(self, cleanup, pid):
        self._fd = os.pidfd_open(pid)
        cleanup.callback(os.close, self._fd)

    def has_ended(self, within):
        return bool(select.select([self._fd], [], [], within)[0])

    def kill(self):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._fd, signal.SIGKILL)


class Machine:
    """The test's own. Its puppets listen at `address`, or else at loopback."""

    architecture = platform.machine()

    def __init__(self, program, prefix=(), address=None):
        self.program, self.prefix, self.address = program, prefix, address

    def listen(self):
        """A socket for puppets' lines, and its name."""
        exchange, name = socket.socket(socket.AF_UNIX), f"offpath-puppets-{uuid.uuid4()}"
        exchange.bind(f"\0{name}")
        exchange.listen()
        return exchange, name

    def launch(self, cleanup, command, line):
        environment = installation.environment() | {"PUPPET_LINE": line}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)

    def process(self, cleanup, pid):
        return Process(cleanup, pid)

    def read(self, file):
        return Path(file).read_text()

    def settle(self):
        """Waits until nothing is on its way between machines."""


class Puppet:
    """One thread of a process."""

    def __init__(self, theatre, name, machine):
        self.theatre, self.name, self.machine, self._verb = theatre, name, machine, "start"
        self._pick_up()
        self.pid = self.must("getpid").result
        self._process = machine.process(theatre.cleanup, self.pid)
        theatre.cleanup.callback(self.kill)

    def _pick_up(self):
        exchange, _ = self.theatre.exchange(self.machine)
        self._line = self.theatre.cleanup.enter_context(exchange.accept()[0])
        self._line.settimeout(TIME_LIMIT_S)
        self.tid = self.answer().result

    def _take(self, size):
        data = bytearray()
        while len(data) < size:
            try:
                more = self._line.recv(size - len(data))
            except TimeoutError:
                self.theatre.fail(f"{self.name} hangs in {self._verb}")
            except ConnectionResetError:
                more = b""
            if not more:
                self.theatre.fail(f"{self.name} died in {self._verb}")
            data += more
        return bytes(data)

    def order(self, verb, *arguments, data=b"", size=None, wanted=0, is_announced=False):
        self.theatre.settle()
        self._verb, size = verb, len(data) if size is None else size
        padded = [*arguments, 0, 0, 0, 0][:4]
        head = ORDER.pack(verb.encode(), *padded, size, len(data), wanted, is_announced)
        self._line.sendall(head + data)
        if is_announced:
            self.answer()

    def answer(self):
        result, number, size = REPORT.unpack(self._take(REPORT.size))
        error = errno.errorcode.get(number, "a wrong answer") if result < 0 else None
        return Answer(result, error, self._take(size))

    def call(self, verb, *arguments, **options):
        self.order(verb, *arguments, **options)
        return self.answer()

    def must(self, verb, *arguments, **options):
        """For a call that sets the scene."""
        answer = self.call(verb, *arguments, **options)
        if answer.error:
            self.theatre.fail(f"{self.name}: {verb} gave {answer}")
        return answer

    def has_answered(self, within=0):
        return bool(select.select([self._line], [], [], within)[0])

    def blocks(self):
        """Whether the announced call goes to sleep, rather than returns."""
        stat = f"/proc/{self.pid}/task/{self.tid}/stat"
        give_up, times_asleep = time.monotonic() + TIME_LIMIT_S, 0
        while times_asleep < 2:
            self.theatre.settle()
            if self.has_answered(FALL_ASLEEP_S):
                return False
            is_asleep = self.machine.read(stat).rpartition(") ")[2].startswith("S")
            times_asleep = times_asleep + 1 if is_asleep else 0
            if time.monotonic() > give_up:
                self.theatre.fail(f"{self.name} never sleeps in {self._verb}")
        return not self.has_answered()

    def beget(self, verb, *arguments):
        """A new process or thread."""
        self.must(verb, *arguments)
        self.theatre.note(f"{self.name}: {verb}")
        return Puppet(self.theatre, f"{self.name}'s {verb}", self.machine)

    def exec(self, verb="exec"):
        self.order(verb)
        self._pick_up()
        self.theatre.note(f"{self.name}: {verb}")

    def interrupt(self, by):
        by.must("tgkill", self.tid, signal.SIGUSR1)

    def end(self, how):
        """By `exit`, `exit_now` or `kill`. Returns once the kernel has closed its descriptors."""
        self.kill() if how == "kill" else self.order(how)
        if not self._process.has_ended(TIME_LIMIT_S):
            self.theatre.fail(f"{self.name} hangs in {how}")
        self.theatre.note(f"{self.name}: {how}")

    def kill(self):
        self._process.kill()


class Theatre:
    """One performance. Given a `script`, it fails at the first line that departs from it."""

    def __init__(self, machines, is_one_process, script=None, warm_up=0, most_rounds=0):
        """`machines` are the client's and the server's."""
        self._machines, self._script, self._exchanges = machines, script, {}
        self.is_one_process = is_one_process
        self.transcript = []
        #: How many round trips a new connection makes in shared memory before it is used.
        self.warm_up, self.most_rounds = warm_up, most_rounds
        #: The bytes that have arrived over connections that should be on the fast path.
        self.received = 0

    def __enter__(self):
        self.cleanup = ExitStack()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def exchange(self, machine):
        if machine not in self._exchanges:
            exchange, _ = self._exchanges[machine] = machine.listen()
            self.cleanup.enter_context(exchange).settimeout(TIME_LIMIT_S)
        return self._exchanges[machine]

    def settle(self):
        for machine in self._machines:
            machine.settle()

    def hire(self, name, machine, is_plain=False):
        """A puppet in a new process, which if plain never has the library."""
        command = [*([] if is_plain else machine.prefix), machine.program]
        machine.launch(self.cleanup, command, self.exchange(machine)[1])
        puppet = Puppet(self, name, machine)
        puppet.must("catch", signal.SIGPIPE)
        return puppet

    def cast(self):
        """A client and a server: two threads of one process, or two processes."""
        client = self.hire("client", self._machines[0])
        if not self.is_one_process:
            return client, self.hire("server", self._machines[1])
        client.must("thread")
        return client, Puppet(self, "server", client.machine)

    def note(self, line):
        if self._script is not None:
            expected = [*self._script, "nothing more"][len(self.transcript)]
            if line != expected:
                self.fail(f"kernel TCP gave   {expected}\nbut this run gave {line}")
        self.transcript.append(line)

    def fail(self, why):
        __tracebackhide__ = True
        recent = "\n".join(self.transcript[-CONTEXT_LINES:])
        raise AssertionError(f"{why}\nafter {len(self.transcript)} lines that end:\n{recent}")
