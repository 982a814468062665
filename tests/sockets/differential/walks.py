"""Random sequences of calls on one connection. A seed fixes each of them."""

import random
import signal
import socket
from dataclasses import dataclass

from differential import ends
from differential.ends import EDGE, EVERYTHING, IN, LONG, MODIFY, ONE_SHOT, OUT, RDHUP, noise

STEPS = 150
#: The kernel delivers this much at once, whether or not it is read.
MOST_UNREAD = 24_000
MOST_HANDOVERS = 3


@dataclass
class Side:
    end: ends.End
    level: ends.Epoll
    edge: ends.Epoll
    unread: int = 0
    is_shut: bool = False
    is_blocking: bool = True


class Walk:
    def __init__(self, a, b, seed):
        self.random, self.handovers = random.Random(seed), 0
        self.sides = [Side(it, *self._watch(it)) for it in (a, b)]

    @staticmethod
    def _watch(end):
        level = ends.Epoll(end.puppet, "level").add(end, IN | RDHUP)
        return level, ends.Epoll(end.puppet, "edge").add(end, IN | EDGE)

    def _replace(self, own, end):
        own.level.end.close()
        own.edge.end.close()
        own.end.close()
        own.end = end
        own.level, own.edge = self._watch(end)

    def _size(self, most):
        return self.random.randint(1, min(most, self.random.choice([4, 100, 5000, MOST_UNREAD])))

    def send(self, own, peer):
        if room := MOST_UNREAD - peer.unread:
            data = noise(self._size(room), self.random.random())
            peer.unread += len(data) * own.end.send(data, self.random.choice(ends.SENDS))

    def send_file(self, own, peer):
        if (room := MOST_UNREAD - peer.unread) and not own.is_shut:
            size = self._size(room)
            if self.random.random() < 0.5:
                verb, source = "sendfile", ends.file(own.end.puppet, noise(size))
            else:
                verb, (source, inlet) = "splice", ends.pipe(own.end.puppet)
                inlet.send(noise(size), "write")
                inlet.close()
            ends.relay(verb, source, own.end, size)
            source.close()
            peer.unread += size

    def receive(self, own, peer):
        size = self._size(MOST_UNREAD)
        if own.is_blocking and size > own.unread and not peer.is_shut:
            how = self.random.choice(ends.RECEIVES_WITH_FLAGS), socket.MSG_DONTWAIT
        else:
            how = self.random.choice(ends.RECEIVES), 0
        own.unread -= len(own.end.receive(size, *how)[0])

    def peek(self, own, _):
        size = self._size(own.unread) if own.unread else 1
        flags = socket.MSG_PEEK | (socket.MSG_WAITALL if own.unread else socket.MSG_DONTWAIT)
        own.end.receive_once(size, self.random.choice(ends.RECEIVES_WITH_FLAGS), flags)

    def look(self, own, _):
        mask = self.random.choice([IN, OUT, IN | OUT, EVERYTHING])
        own.end.ready(mask, verb=self.random.choice([*ends.POLLS, *ends.SELECTS]))
        own.end.unread()

    def look_by_level(self, own, _):
        if self.random.random() < 0.3:
            mask = self.random.choice([IN, OUT, IN | RDHUP, EVERYTHING])
            own.level.control(MODIFY, own.end, mask | self.random.choice([0, ONE_SHOT]))
        own.level.wait(0, self.random.choice(ends.EPOLLS))

    def drain_by_edge(self, own, peer):
        """At the stream's end a socket stays readable, and more edges would be harmless."""
        if not peer.is_shut and own.edge.wait():
            own.unread -= len(own.end.receive(MOST_UNREAD + 1, flags=socket.MSG_DONTWAIT)[0])

    def wake(self, own, peer):
        if not (own.unread or peer.is_shut):
            verb = self.random.choice([*ends.POLLS, *ends.SELECTS])
            waiting = ends.begin_wait([own.end], IN, LONG, verb)
            own.unread += peer.end.send(b"!")
            waiting.result()

    def switch_mode(self, own, _):
        own.is_blocking = not own.is_blocking
        own.end.set_blocking(own.is_blocking, self.random.choice(["fcntl", "ioctl"]))

    def dup(self, own, _):
        self._replace(own, own.end.dup())

    def hand_over(self, own, _):
        """To a thread, or to a child, which may exec. The parent's copy stays open."""
        if self.handovers < MOST_HANDOVERS:
            self.handovers += 1
            how = self.random.choice(["thread", "fork", "exec", "posix_spawn"])
            heir = own.end.puppet.beget("fork" if how == "exec" else how)
            if how == "exec":
                heir.exec()
            heir.must("catch", signal.SIGPIPE)
            own.end = own.end.held_by(heir)
            own.level, own.edge = self._watch(own.end)

    def shut(self, own, peer):
        if not own.is_shut:
            own.is_shut = True
            own.end.shutdown()
            peer.end.ready(RDHUP, LONG)

    def take(self, steps):
        weights = {
            self.send: 25,
            self.send_file: 4,
            self.receive: 25,
            self.peek: 6,
            self.look: 10,
            self.look_by_level: 10,
            self.drain_by_edge: 6,
            self.wake: 6,
            self.switch_mode: 3,
            self.dup: 2,
            self.hand_over: 1.5,
            self.shut: 0.7,
        }
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            step(*self.random.sample(self.sides, 2))
        for own, peer in (self.sides, self.sides[::-1]):
            self.shut(peer, own)
            own.end.receive(MOST_UNREAD + 1)
            own.end.ready()


def walk(seed, theatre):
    Walk(*ends.connect(*theatre.cast()), seed).take(STEPS)
