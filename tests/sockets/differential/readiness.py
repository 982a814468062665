"""poll, select and epoll."""

import signal
import socket

from differential import ends
from differential.ends import (
    BRIEF,
    DELETE,
    EDGE,
    FOREVER,
    IN,
    LONG,
    MODIFY,
    ONE_SHOT,
    OUT,
    RDHUP,
    Epoll,
    begin_wait,
    exchange,
    noise,
)
from differential.puppets import RETURNED, digest
from differential.scenarios import connected, scenario

RALLY = 400


@connected(*ends.POLLS, *ends.SELECTS)
def readiness_by(a, b, verb):
    outlet, inlet = ends.pipe(b.puppet)
    both = [b, outlet]
    b.ready(verb=verb)
    begin_wait(both, IN, BRIEF, verb).result()
    for sender, receiver in ((a, b), (inlet.held_by(b.puppet.beget("thread")), outlet)):
        waiting = begin_wait(both, IN, FOREVER, verb).blocks()
        sender.send(b"!", "write")
        waiting.result()
        receiver.receive(1, "read")
    a.send(b"!")
    inlet.send(b"!", "write")
    b.ready(IN, LONG, verb)
    begin_wait(both, IN | OUT, 0, verb).result()
    b.receive(1)
    waiting = begin_wait([b], IN, LONG, verb).blocks()
    a.shutdown()
    waiting.result()
    b.ready(verb=verb)


@connected("poll", "select", "level", "edge")
def room_to_write_wakes(a, b, waiter):
    sent = a.fill()
    if waiter in {"level", "edge"}:
        waiting = Epoll(a.puppet).add(a, OUT | EDGE * (waiter == "edge")).begin_wait(LONG)
    else:
        waiting = begin_wait([a], OUT, LONG, waiter)
    waiting.blocks()
    b.expect(sent)
    waiting.result()


@connected("poll", "select", "epoll")
def a_signal_interrupts(a, b, waiter):
    helper = b.puppet.beget("thread")
    b.puppet.must("catch", signal.SIGUSR1)
    if waiter == "epoll":
        waiting = Epoll(b.puppet).add(b, IN).begin_wait(LONG)
    else:
        waiting = begin_wait([b], IN, LONG, waiter)
    waiting.blocks()
    b.puppet.interrupt(by=helper)
    waiting.result()
    exchange(a, b)


@connected()
def a_closed_descriptor_is_invalid(a, b):
    exchange(a, b)
    b.close()
    b.ready()
    b.receive(1)
    b.send(b"x")
    b.close()


@connected(*ends.EPOLLS)
def level_triggered(a, b, verb):
    epoll = Epoll(b.puppet).add(b, IN | RDHUP)
    epoll.wait(BRIEF, verb)
    waiting = epoll.begin_wait(FOREVER, verb).blocks()
    a.send(noise(100))
    waiting.result()
    for _ in range(2):
        epoll.wait(0, verb)
        b.receive(50)
    epoll.wait(0, verb)
    epoll.control(MODIFY, b, IN | OUT | RDHUP).wait(0, verb)
    epoll.control(MODIFY, b, IN | RDHUP).wait(0, verb)
    a.close()
    epoll.wait(LONG, verb)
    epoll.wait(0, verb)


@connected()
def edge_triggered(a, b):
    epoll = Epoll(b.puppet).add(b, IN | RDHUP | EDGE)
    epoll.wait()
    for piece in range(2):
        # The second comes while the first is unread.
        waiting = epoll.begin_wait(LONG).blocks()
        a.send(noise(100, piece))
        waiting.result()
        epoll.wait()
    b.receive(50)
    epoll.wait(BRIEF)
    epoll.control(MODIFY, b, IN | RDHUP | EDGE).wait()
    b.receive(200, flags=socket.MSG_DONTWAIT)
    epoll.wait()
    a.shutdown()
    epoll.wait(LONG)
    epoll.wait()


@connected()
def edge_triggered_both_ways(a, b):
    epoll = Epoll(b.puppet).add(b, IN | OUT | EDGE)
    epoll.wait()
    epoll.wait()
    a.send(b"!")
    epoll.wait(LONG)
    b.receive(2, flags=socket.MSG_DONTWAIT)
    epoll.wait()


@connected()
def one_shot(a, b):
    epoll = Epoll(b.puppet).add(b, IN | ONE_SHOT)
    a.send(noise(10))
    epoll.wait(LONG)
    a.send(noise(20))
    epoll.wait(BRIEF)
    epoll.control(MODIFY, b, IN | ONE_SHOT).wait()
    epoll.wait()
    b.receive(30)
    epoll.control(MODIFY, b, IN | ONE_SHOT).wait()
    a.close()
    epoll.wait(LONG)
    epoll.wait()


@connected("epoll", "poll", "select", uses_kernel=True)
def an_epoll_nested_in(a, b, outside):
    inner = Epoll(b.puppet, "inner").add(b, IN)
    if outside == "epoll":
        begin = Epoll(b.puppet, "outer").add(inner.end, IN).begin_wait
    else:

        def begin(timeout):
            return begin_wait([inner.end], IN, timeout, outside)

    for _ in range(2):
        begin(0).result()
        waiting = begin(LONG).blocks()
        a.send(b"!")
        waiting.result()
        begin(0).result()
        inner.wait()
        b.receive(1)
    a.send(b"!")
    begin(LONG).result()


@connected(uses_kernel=True)
def an_epoll_is_nested_before_it_has_a_socket(a, b):
    inner, middle = Epoll(b.puppet, "inner"), Epoll(b.puppet, "middle")
    outer = Epoll(b.puppet, "outer").add(middle.end, IN)
    middle.add(inner.end, IN)
    inner.add(b, IN)
    waiting = outer.begin_wait(LONG).blocks()
    a.send(b"!")
    waiting.result()
    middle.wait()
    inner.wait()
    b.receive(1)
    outer.wait()


@connected()
def two_epolls_watch_one_socket(a, b):
    epolls = [Epoll(b.puppet, f"epoll{it}").add(b, IN | EDGE) for it in range(2)]
    a.send(b"!")
    for epoll in epolls:
        epoll.wait(LONG)
        epoll.wait()
    b.receive(1)


@connected()
def epoll_refuses_what_the_kernel_does(a, b):
    epoll = Epoll(b.puppet)
    epoll.control(MODIFY, b, IN).control(DELETE, b).add(b, IN).add(b, IN)
    a.send(b"!")
    epoll.wait(LONG)
    epoll.wait(most=0)
    epoll.control(DELETE, b).wait()
    epoll.control(DELETE, b).add(b, IN).wait()
    b.receive(1)


@connected()
def epoll_watches_until_the_last_copy_closes(a, b):
    epoll, copy = Epoll(b.puppet).add(b, IN), b.dup()
    b.close()
    a.send(noise(2))
    epoll.wait(LONG)
    copy.receive(1)
    copy.close()
    epoll.wait()


@scenario()
def a_socket_joins_an_epoll_before_it_connects(client, server):
    """As nginx's sockets to its upstreams do."""
    listener = ends.listen(server)
    a = ends.tcp_socket(client, "a", flags=socket.SOCK_NONBLOCK)
    epoll = Epoll(client).add(a, IN | EDGE)
    a.do("connect", data=listener.address())
    b = ends.accept(listener)
    a.ready(OUT, LONG)
    epoll.wait()
    ends.warm_up(a, b)
    for _ in range(2):
        waiting = epoll.begin_wait(LONG).blocks()
        b.send(noise(100))
        waiting.result()
        a.receive(200)


@scenario()
def a_short_list_of_events_starves_nobody(client, server):
    pairs = [ends.connect(client, server, it) for it in range(4)]
    epoll, (outlet, inlet) = Epoll(server), ends.pipe(server)
    for sender, receiver in [*pairs, (inlet, outlet)]:
        epoll.add(receiver, IN)
        sender.send(b"!", "write")
        receiver.ready(IN, LONG)
    epoll.wait()
    seen = {name for _ in range(20) for name in epoll.wait(most=1, is_noted=False)}
    epoll.end.note("one event at a time", sorted(seen))
    for _, receiver in pairs:
        receiver.receive(1)


@connected("add", "modify")
def another_thread_wakes_an_epoll_by(a, b, change):
    epoll, waiter = Epoll(b.puppet), b.puppet.beget("thread")
    a.send(b"!")
    b.ready(IN, LONG)
    if change == "modify":
        epoll.add(b, 0)
    waiting = epoll.begin_wait(LONG, by=waiter).blocks()
    epoll.control(MODIFY if change == "modify" else ends.ADD, b, IN)
    waiting.result()
    b.receive(1)


@connected("recv", "poll", "level", "edge")
def no_wake_up_is_lost_in(a, b, waiter):
    epolls = {}
    for end in (a, b):
        end.set_blocking(waiter == "recv")
        if waiter in {"level", "edge"}:
            epolls[end] = Epoll(end.puppet).add(end, IN | EDGE * (waiter == "edge")).end.fd
    a.send(b"\0")
    for end in (a, b):
        end.puppet.order("rally", end.fd, epolls.get(end, -1), size=RALLY, wanted=RETURNED)
    for end in (a, b):
        answer = end.puppet.answer()
        end.count(len(answer.data))
        end.note("a rally", answer.error or digest(answer.data))
