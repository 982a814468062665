"""Descriptors in a puppet's hands. What is done with them goes into the transcript.

Their numbers stay out of it, and so do short counts: a transfer repeats its call until it is whole.
"""

import fcntl
import os
import random
import select
import socket
import struct
import termios
from dataclasses import dataclass, replace
from functools import lru_cache

from differential.puppets import RETURNED, TIME_LIMIT_S, Puppet, digest

SENDS = ["write", "writev", "send", "sendto", "sendmsg", "sendmmsg"]
RECEIVES_WITH_FLAGS = ["recv", "recvfrom", "recvmsg", "recvmmsg", "recv_chk", "recvfrom_chk"]
RECEIVES = ["read", "readv", "read_chk", *RECEIVES_WITH_FLAGS]
POLLS = ["poll", "ppoll", "poll_chk", "ppoll_chk"]
SELECTS = ["select", "pselect"]
EPOLLS = ["epoll_wait", "epoll_pwait"]

IN, OUT, RDHUP = select.POLLIN, select.POLLOUT, select.POLLRDHUP
EDGE, ONE_SHOT = select.EPOLLET, select.EPOLLONESHOT
EVERYTHING = IN | OUT | RDHUP | select.POLLPRI
EVENT_NAMES = ["IN", "PRI", "OUT", "ERR", "HUP", "NVAL", "RDNORM", "WRNORM", "RDHUP"]
ADD, DELETE, MODIFY = 1, 2, 3
#: Timeouts, in milliseconds.
FOREVER, LONG, BRIEF = -1, TIME_LIMIT_S * 500, 20
#: How long after a send its acknowledgement may still come, in milliseconds.
LAST_ACK = 3 * BRIEF

INT, POLLED = struct.Struct("i"), struct.Struct("ihh")
FD_SET_SIZE = 128
ADDRESS_SIZES = {socket.AF_INET: 16, socket.AF_INET6: 28}


@lru_cache(maxsize=8)
def noise(size, seed=0):
    return random.Random(f"{size} {seed}").randbytes(size)


def events(mask):
    named = {name: getattr(select, f"POLL{name}") for name in EVENT_NAMES}
    rest = mask & ~sum(named.values())
    return "|".join([it for it, bit in named.items() if mask & bit] + [hex(rest)] * bool(rest))


@dataclass(frozen=True)
class Pending:
    """A call that has begun."""

    puppet: Puppet
    finish: object

    def blocks(self):
        self.puppet.theatre.note(f"{self.puppet.name} blocks: {self.puppet.blocks()}")
        return self

    def result(self):
        return self.finish(self.puppet.answer())


@dataclass(frozen=True)
class End:
    puppet: Puppet
    fd: int
    name: str
    #: Whether what it receives should have come by the fast path.
    is_fast: bool = False

    def held_by(self, puppet):
        return replace(self, puppet=puppet)

    def note(self, what, outcome):
        self.puppet.theatre.note(f"{self.puppet.name}: {what} on {self.name} -> {outcome}")

    def count(self, size):
        self.puppet.theatre.received += size * self.is_fast

    def do(self, verb, *arguments, **options):
        answer = self.puppet.call(verb, self.fd, *arguments, **options)
        self.note(" ".join([verb, *map(str, arguments)]), answer)
        return answer

    def close(self, verb="close"):
        self.do(verb)

    def shutdown(self, how=socket.SHUT_WR):
        self.do("shutdown", int(how))

    def dup(self, verb="dup", *arguments):
        fd = self.puppet.must(verb, self.fd, *arguments).result
        self.note(verb, "a copy")
        return replace(self, fd=fd, name=self.name.rstrip("'") + "'")

    def set_blocking(self, is_blocking, verb="fcntl"):
        if verb == "ioctl":
            self.do(verb, termios.FIONBIO, data=INT.pack(not is_blocking))
        else:
            self.do(verb, fcntl.F_SETFL, 0 if is_blocking else os.O_NONBLOCK)

    def set_option(self, option, data, level=socket.SOL_SOCKET):
        self.puppet.must("setsockopt", self.fd, level, option, data=data)

    def set_timeout(self, option, milliseconds):
        self.set_option(option, struct.pack("ll", 0, milliseconds * 1000))

    def _ask(self, what, verb, *arguments):
        answer = self.puppet.call(verb, self.fd, *arguments, size=INT.size, wanted=INT.size)
        self.note(what, answer.error or INT.unpack(answer.data)[0])

    def option(self, name, level=socket.SOL_SOCKET):
        self._ask(name, "getsockopt", level, getattr(socket, name))

    def unread(self):
        self._ask("FIONREAD", "ioctl", termios.FIONREAD)

    def address(self, verb="getsockname", family=socket.AF_INET):
        size = ADDRESS_SIZES[family]
        return self.puppet.must(verb, self.fd, size=size, wanted=size).data

    def send(self, data, verb="send", flags=0):
        """Returns whether all of it was taken."""
        rest, error = data, None
        while rest and not error:
            answer = self.puppet.call(verb, self.fd, flags, data=rest)
            rest, error = rest[max(answer.result, 0) :], answer.error
        self.note(f"{verb} {digest(data)}", error or "all")
        return not error

    def fill(self):
        """Sends until it would block. Returns what was sent, whose length may differ by run."""
        sent, chunk = bytearray(), noise(1 << 18)
        while True:
            answer = self.puppet.call("send", self.fd, socket.MSG_DONTWAIT, data=chunk)
            sent += chunk[: max(answer.result, 0)]
            # Acknowledgements that are on their way may yet make room.
            if answer.error and (answer.error != "EAGAIN" or not self._gets_room()):
                self.note("send until full", answer)
                return bytes(sent)

    def _gets_room(self):
        return self.puppet.must("poll", LAST_ACK, data=POLLED.pack(self.fd, OUT, 0)).result

    def gather(self, size, verb="recv", flags=0):
        """Up to `size` bytes, and why there were no more. Nothing is noted."""
        data = bytearray()
        while len(data) < size:
            room = min(size - len(data), 1 << 20)
            answer = self.puppet.call(verb, self.fd, flags, size=room, wanted=RETURNED)
            if answer.result <= 0:
                self.count(len(data))
                return bytes(data), answer.error or "EOF"
            data += answer.data
        self.count(size)
        return bytes(data), None

    def receive(self, size, verb="recv", flags=0):
        data, ending = self.gather(size, verb, flags)
        self.note(f"{verb} {size}", digest(data) + f", then {ending}" * bool(ending))
        return data, ending

    def expect(self, data):
        """For bytes whose number may differ by run."""
        self.note("recv what was sent", self.gather(len(data)) == (data, None))

    def begin_receive(self, size, verb="recv", flags=0):
        """One call, whose count is compared."""

        def finish(answer):
            self.count(len(answer.data) * (not flags & socket.MSG_PEEK))
            self.note(f"one {verb} {size}, flags {flags:#x}", answer.error or digest(answer.data))
            return answer.data

        self.puppet.order(verb, self.fd, flags, size=size, wanted=RETURNED, is_announced=True)
        return Pending(self.puppet, finish)

    def receive_once(self, size, verb="recv", flags=0):
        return self.begin_receive(size, verb, flags).result()

    def begin_send(self, data, verb="send", flags=0):
        """One call. A count short of the whole is noted only as that."""

        def finish(answer):
            outcome = answer.error or ("all" if answer.result == len(data) else "part")
            self.note(f"one {verb} {digest(data)}", outcome)
            return data[: max(answer.result, 0)]

        self.puppet.order(verb, self.fd, flags, data=data, is_announced=True)
        return Pending(self.puppet, finish)

    def ready(self, mask=EVERYTHING, timeout=0, verb="poll"):
        return begin_wait([self], mask, timeout, verb).result()


def begin_wait(ends, mask, timeout, verb="poll"):
    """With any of POLLS or SELECTS."""
    puppet, width = ends[0].puppet, FD_SET_SIZE * 8
    kinds = [IN, OUT, select.POLLPRI]
    if "poll" in verb:
        data = b"".join(POLLED.pack(it.fd, mask, 0) for it in ends)
    else:
        wanted = [(at, it.fd) for at, kind in enumerate(kinds) for it in ends if mask & kind]
        data = sum(1 << at * width + fd for at, fd in wanted).to_bytes(3 * FD_SET_SIZE, "little")

    def found(data):
        if "poll" in verb:
            return [happened for _, _, happened in POLLED.iter_unpack(data)]
        bits = int.from_bytes(data, "little")
        return [
            sum(kind for at, kind in enumerate(kinds) if bits >> at * width + it.fd & 1)
            for it in ends
        ]

    def finish(answer):
        states = {it.name: events(mask) for it, mask in zip(ends, found(answer.data), strict=False)}
        outcome = answer.error or f"{answer} {states}"
        puppet.theatre.note(f"{puppet.name}: {verb} for {events(mask)} -> {outcome}")

    limit = max(it.fd for it in ends) + 1
    puppet.order(verb, timeout, limit, data=data, wanted=len(data), is_announced=True)
    return Pending(puppet, finish)


class Epoll:
    def __init__(self, puppet, name="epoll"):
        self.end = End(puppet, puppet.must("epoll_create").result, name)
        self._names = []
        self._event = struct.Struct("=IQ" if puppet.machine.architecture == "x86_64" else "IQ")

    def control(self, operation, end, mask=0):
        self._names.append(end.name)
        # All 64 bits of the user's data must come back.
        event = self._event.pack(mask, len(self._names) - 1 << 40 | 0xFACE)
        answer = self.end.puppet.call("epoll_ctl", self.end.fd, operation, end.fd, data=event)
        word = {ADD: "add", DELETE: "delete", MODIFY: "modify"}[operation]
        self.end.note(f"{word} {end.name} {events(mask)}", answer)
        return self

    def add(self, end, mask):
        return self.control(ADD, end, mask)

    def begin_wait(self, timeout, verb="epoll_wait", most=64, by=None, is_noted=True):
        end = self.end.held_by(by or self.end.puppet)

        def finish(answer):
            found = list(self._event.iter_unpack(answer.data))[: answer.result]
            named = sorted((self._names[tag >> 40], events(mask), hex(tag)) for mask, tag in found)
            if is_noted:
                end.note(verb, answer.error or named)
            return [name for name, *_ in named]

        size = most * self._event.size
        end.puppet.order(verb, timeout, end.fd, size=size, wanted=size, is_announced=True)
        return Pending(end.puppet, finish)

    def wait(self, timeout=0, verb="epoll_wait", **options):
        return self.begin_wait(timeout, verb, **options).result()


def tcp_socket(puppet, name, family=socket.AF_INET, flags=0):
    end = End(puppet, puppet.must("socket", family, socket.SOCK_STREAM | flags).result, name, True)
    # Otherwise, when the kernel delivers a small write depends on a timer.
    end.set_option(socket.TCP_NODELAY, INT.pack(1), socket.IPPROTO_TCP)
    return end


def home(puppet, family=socket.AF_INET):
    """Where it listens, at any port."""
    start, own = struct.pack("H", family) + bytes(2), puppet.machine.address
    if family == socket.AF_INET:
        return start + socket.inet_aton(own or "127.0.0.1") + bytes(8)
    return start + bytes(4) + socket.inet_pton(family, f"::ffff:{own}" if own else "::1") + bytes(4)


def listen(puppet, family=socket.AF_INET):
    listener = tcp_socket(puppet, "listener", family)
    puppet.must("bind", listener.fd, data=home(puppet, family))
    puppet.must("listen", listener.fd)
    return listener


def dial(puppet, address, name="a", flags=0):
    end = tcp_socket(puppet, name, struct.unpack_from("H", address)[0], flags)
    end.do("connect", data=address)
    return end


def accept(listener, name="b", flags=None):
    verb = ["accept", listener.fd] if flags is None else ["accept4", listener.fd, flags]
    return End(listener.puppet, listener.puppet.must(*verb, size=32).result, name, True)


def warm_up(a, b):
    """Under the library, brings a connection to shared memory. It leaves no trace."""
    if rounds := a.puppet.theatre.warm_up:
        b.puppet.order("warm_up", b.fd, 0)
        a.puppet.must("warm_up", a.fd, rounds, a.puppet.theatre.most_rounds)
        assert b.puppet.answer().result > 0
        a.count(2 * rounds)


def connect(client, server, suffix="", is_cold=False):
    listener = listen(server)
    ends = dial(client, listener.address(), f"a{suffix}"), accept(listener, f"b{suffix}")
    server.must("close", listener.fd)
    if not is_cold:
        warm_up(*ends)
    return ends


def pipe(puppet):
    out, into = struct.unpack("2i", puppet.must("pipe", size=8, wanted=8).data)
    return End(puppet, out, "pipe's outlet"), End(puppet, into, "pipe's inlet")


def file(puppet, data=b""):
    made = End(puppet, puppet.must("memfd_create").result, "file")
    puppet.must("write", made.fd, data=data)
    puppet.must("lseek", made.fd, 0, os.SEEK_SET)
    return made


def relay(verb, source, sink, size, flags=0, offset=None):
    """With sendfile or splice, until `size` bytes have gone or no more can."""
    moved, ending = 0, None
    position = b"" if offset is None else struct.pack("q", offset)
    while moved < size and not ending:
        arguments = sink.fd, source.fd, size - moved, flags
        answer = source.puppet.call(verb, *arguments, data=position, wanted=len(position))
        if answer.result > 0:
            moved, position = moved + answer.result, answer.data
        else:
            ending = answer.error or "EOF"
    source.count(moved)
    at = f", offset {struct.unpack('q', position)[0]}" if position else ""
    sink.note(f"{verb} {size} from {source.name}", f"{moved}{at}, {ending or 'done'}")


def exchange(a, b, size=1000):
    """Shows that a connection works in both directions."""
    for sender, receiver in ((a, b), (b, a)):
        sender.send(noise(size, sender.name))
        receiver.ready(IN, LONG)
        receiver.receive(size)
