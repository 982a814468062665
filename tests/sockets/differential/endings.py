"""How connections begin and end: connect, accept, shutdown, close, reset and a killed peer."""

import signal
import socket
import struct
from dataclasses import replace
from socket import MSG_DONTWAIT, MSG_NOSIGNAL, SHUT_RD, SHUT_RDWR

from differential import ends
from differential.ends import IN, LONG, OUT, RDHUP, accept, dial, exchange, listen, noise
from differential.scenarios import connected, scenario
from differential.streams import FLOOD

DEATHS = ["kill", "exit", "exit_now"]


def sigpipes(end):
    end.note("SIGPIPEs", end.puppet.call("caught", signal.SIGPIPE))


def await_hang_up(end):
    """Asked for no event, poll waits for HUP or ERR."""
    end.ready(0, LONG)


@scenario("AF_INET", "AF_INET6")
def the_socket_keeps_its_identity(client, server, name):
    family = getattr(socket, name)
    listener = listen(server, family)
    a, b = dial(client, listener.address(family=family)), accept(listener)
    ends.warm_up(a, b)
    exchange(a, b)
    for own, other in ((a, b), (b, a)):
        is_same = own.address("getpeername", family) == other.address(family=family)
        own.note("the peer's name is the other end's", is_same)
        for option in ("SO_TYPE", "SO_DOMAIN", "SO_PROTOCOL", "SO_ERROR"):
            own.option(option)
        own.option("TCP_NODELAY", socket.IPPROTO_TCP)


@scenario()
def non_blocking_connect_and_accept(client, server):
    listener = listen(server)
    listener.set_blocking(False)
    listener.do("accept")
    a = dial(client, listener.address(), flags=socket.SOCK_NONBLOCK)
    a.ready(OUT, LONG)
    a.option("SO_ERROR")
    listener.ready(IN, LONG)
    b = accept(listener, flags=socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC)
    ends.warm_up(a, b)
    for end in (a, b):
        end.receive(1)
    exchange(a, b)


@scenario()
def a_refused_connection(client, server):
    deaf = ends.tcp_socket(server, "deaf")
    server.must("bind", deaf.fd, data=ends.home(server))
    a = dial(client, deaf.address())
    a.send(b"x", flags=MSG_NOSIGNAL)
    a = dial(client, deaf.address(), flags=socket.SOCK_NONBLOCK)
    a.ready(OUT, LONG)
    a.option("SO_ERROR")
    exchange(*ends.connect(client, server))


@scenario("stays", "shuts_down", "closes")
def before_it_is_accepted_the_client_sends_and(client, server, then):
    listener = listen(server)
    a = dial(client, listener.address())
    a.send(noise(3000))
    if then != "stays":
        a.shutdown() if then == "shuts_down" else a.close()
    b = accept(listener)
    replace(b, is_fast=False).receive(3000)
    if then == "stays":
        ends.warm_up(a, b)
        exchange(a, b)
        a.close()
    b.receive(1)


@scenario("send", "poll", "epoll")
def a_server_that_is_slow_to_accept_never_blocks(client, server, waiter):
    listener = listen(server)
    a = dial(client, listener.address())
    for piece in range(3):
        if waiter == "poll":
            a.ready(OUT, LONG)
        elif waiter == "epoll":
            ends.Epoll(client).add(a, OUT).wait(LONG)
        a.send(noise(16_384, piece))
    b = accept(listener)
    replace(b, is_fast=False).receive(3 * 16_384)
    ends.warm_up(a, b)
    exchange(a, b)


@scenario()
def a_listener_closes_with_a_client_waiting(client, server):
    listener = listen(server)
    a = dial(client, listener.address())
    listener.ready(IN, LONG)
    waiting = a.begin_receive(1).blocks()
    listener.close()
    waiting.result()


@scenario()
def clients_in_a_queue_keep_their_own_streams(client, server):
    listener = listen(server)
    clients = [dial(client, listener.address(), f"a{it}") for it in range(20)]
    by_address = {it.address(): it for it in clients}
    accepted = {(b := accept(listener)).address("getpeername"): b for _ in clients}
    for a in clients:
        ends.warm_up(a, accepted[a.address()])
        a.send(noise(500, a.name))
    for address in by_address:
        accepted[address].receive(500)


@scenario("client", "server", needs_two_processes=True)
def without_the_library_in_the(client, server, side):
    plain = client.theatre.hire("plain", (client if side == "client" else server).machine, True)
    pair = ends.connect(*((plain, server) if side == "client" else (client, plain)), is_cold=True)
    a, b = (replace(it, is_fast=False) for it in pair)
    for _ in range(100):
        exchange(a, b)
    a.close()
    b.receive(1)


@connected(uses_kernel=True)
def half_closing(a, b):
    a.send(noise(1000))
    a.shutdown()
    b.ready(RDHUP, LONG)
    b.ready()
    b.receive(2000)
    b.receive(1)
    a.ready()
    a.send(b"late")
    sigpipes(a)
    a.send(b"late", flags=MSG_NOSIGNAL)
    sigpipes(a)
    b.send(noise(2000))
    a.receive(2000)
    b.shutdown()
    a.receive(1)
    a.ready()
    b.ready()


@connected(uses_kernel=True)
def shutting_down_reads(a, b):
    a.send(noise(100))
    b.ready(IN, LONG)
    b.shutdown(SHUT_RD)
    b.ready()
    b.receive(200)
    b.send(noise(300))
    a.receive(300)
    a.ready()


@connected()
def shutting_down_both_ways(a, b):
    exchange(a, b)
    a.do("shutdown", 17)
    a.shutdown(SHUT_RDWR)
    a.ready()
    a.receive(1)
    a.send(b"late", flags=MSG_NOSIGNAL)
    b.receive(1)
    b.ready()


@connected("shutdown", "close")
def a_blocked_receive_ends_at_the_peer_s(a, b, how):
    exchange(a, b)
    waiting = b.begin_receive(1).blocks()
    getattr(a, how)()
    waiting.result()


@connected("shutdown", "close")
def all_that_was_sent_outlives(a, b, how):
    sent = a.fill()
    getattr(a, how)()
    b.expect(sent)
    b.receive(1)


@connected()
def writing_to_a_closed_peer(a, b):
    exchange(a, b)
    b.close()
    a.ready(RDHUP, LONG)
    a.ready()
    a.send(b"first")
    await_hang_up(a)
    a.ready()
    a.send(b"second")
    sigpipes(a)
    a.receive(1)
    a.ready()


@connected("recv", "send", "SO_ERROR")
def closing_with_unread_bytes_resets(a, b, seen_by):
    exchange(a, b)
    a.send(b"never read")
    b.ready(IN, LONG)
    b.close()
    await_hang_up(a)
    a.ready()
    for _ in range(2):
        if seen_by == "SO_ERROR":
            a.option(seen_by)
        elif seen_by == "send":
            a.send(b"x", flags=MSG_NOSIGNAL)
        else:
            a.receive(1)
    a.ready()


@connected()
def closing_without_lingering_resets(a, b):
    exchange(a, b)
    b.set_option(socket.SO_LINGER, struct.pack("ii", 1, 0))
    waiting = a.begin_receive(1).blocks()
    b.close()
    waiting.result()
    a.receive(1)
    a.send(b"x", flags=MSG_NOSIGNAL)


@connected()
def a_blocked_send_ends_when_the_peer_closes(a, b):
    exchange(a, b)
    a.fill()
    sending = a.begin_send(noise(FLOOD), flags=MSG_NOSIGNAL).blocks()
    b.close()
    # The kernel may have found room for a part of it.
    a.note("the send is cut short", sending.puppet.answer().result < FLOOD)
    a.note("the next fails", a.puppet.call("send", a.fd, MSG_NOSIGNAL, data=b"x").result < 0)
    a.send(b"x", flags=MSG_NOSIGNAL)


@connected(*DEATHS, needs_two_processes=True)
def last_words_outlive_a_peer_s(a, b, death):
    b.send(noise(5000))
    b.puppet.end(death)
    a.ready(RDHUP, LONG)
    a.receive(6000)
    a.send(b"first")
    await_hang_up(a)
    a.send(b"second", flags=MSG_NOSIGNAL)


@connected("recv", "poll", "select", "epoll", needs_two_processes=True)
def a_killed_peer_wakes(a, b, waiter):
    exchange(a, b)
    if waiter == "recv":
        waiting = a.begin_receive(1)
    elif waiter == "epoll":
        waiting = ends.Epoll(a.puppet).add(a, IN | RDHUP | ends.EDGE).begin_wait(LONG)
    else:
        waiting = ends.begin_wait([a], IN, LONG, waiter)
    waiting.blocks()
    b.puppet.end("kill")
    waiting.result()
    a.receive(1)


@connected(needs_two_processes=True)
def a_killed_peer_is_noticed_without_waiting(a, b):
    exchange(a, b)
    b.puppet.end("kill")
    a.receive(1, flags=MSG_DONTWAIT)


@connected(needs_two_processes=True)
def a_peer_killed_with_unread_bytes_resets(a, b):
    exchange(a, b)
    a.send(b"never read")
    b.ready(IN, LONG)
    waiting = a.begin_receive(1).blocks()
    b.puppet.end("kill")
    waiting.result()
    a.send(b"x", flags=MSG_NOSIGNAL)


@connected(needs_two_processes=True)
def a_peer_killed_in_a_send_leaves_a_prefix(a, b):
    sent = a.fill() + noise(FLOOD)
    a.begin_send(noise(FLOOD)).blocks()
    a.puppet.end("kill")
    got, ending = b.gather(len(sent))
    b.note("a prefix", f"{bool(got) and sent.startswith(got)}, then {ending}")


@connected(needs_two_processes=True)
def a_killed_peer_wakes_a_blocked_send(a, b):
    exchange(a, b)
    a.fill()
    sending = a.begin_send(noise(FLOOD), flags=MSG_NOSIGNAL).blocks()
    b.puppet.end("kill")
    a.note("the send is cut short", sending.puppet.answer().result < FLOOD)
