"""One socket in several hands, and one number for several things: dup, fork, exec and threads."""

import fcntl
import os
import socket

from differential import ends
from differential.ends import IN, LONG, End, Epoll, exchange, noise
from differential.puppets import RETURNED
from differential.scenarios import connected, scenario
from differential.streams import MIB

HIGH_FD = 200
COPIES = {
    "dup": ["dup"],
    "dup2": ["dup2", HIGH_FD],
    "dup3": ["dup3", HIGH_FD, os.O_CLOEXEC],
    "fcntl": ["fcntl", fcntl.F_DUPFD, HIGH_FD],
    "fcntl64": ["fcntl64", fcntl.F_DUPFD_CLOEXEC, 0],
}
CLOSES = ["close", "close_range", "close_by_number", "close_unseen"]


@connected(*COPIES, uses_kernel=True)
def a_copy_by(a, b, how):
    a.send(noise(300))
    b.receive(100)
    copy = b.dup(*COPIES[how])
    copy.do("fcntl", fcntl.F_GETFD)
    copy.receive(100)
    b.receive(100)
    copy.set_blocking(False)
    b.receive(1)
    b.close()
    a.ready()
    exchange(a, copy)
    copy.close()
    a.receive(1)


@scenario()
def dup2_closes_what_it_replaces(client, server):
    (a1, b1), (a2, b2) = (ends.connect(client, server, it) for it in "12")
    exchange(a1, b1)
    exchange(a1, b1.dup("dup2", b1.fd))
    copy = b2.dup("dup2", b1.fd)
    a1.receive(1)
    exchange(a2, copy)
    ends.file(server, b"a file").dup("dup2", copy.fd).receive(10, "read")
    exchange(a2, b2)


def reuse(end, close, make):
    """Closes `end`, and returns what `make` gives, which must take its number."""
    while end.puppet.must("memfd_create").result < end.fd:
        pass
    end.close(close)
    made = make()
    if made.fd != end.fd:
        end.puppet.theatre.fail(f"{made.name} has {made.fd}, but {end.fd} was the lowest free")
    return made


@connected(*CLOSES)
def a_file_takes_the_number_after(a, b, close):
    exchange(a, b)
    file = reuse(b, close, lambda: End(b.puppet, b.puppet.must("memfd_create").result, "file"))
    file.send(b"for the file", "write")
    file.do("lseek", 0, os.SEEK_SET)
    file.receive(20, "read")
    file.send(b"x", "send")
    a.receive(20)


@scenario(*CLOSES)
def a_connection_takes_the_number_after(client, server, close):
    listener = ends.listen(server)
    a, b = ends.dial(client, listener.address()), ends.accept(listener)
    ends.warm_up(a, b)
    epoll = Epoll(server).add(b, IN)
    exchange(a, b)
    later = ends.dial(client, listener.address(), "a2")
    successor = reuse(b, close, lambda: ends.accept(listener, "b2"))
    a.receive(1)
    epoll.wait()
    epoll.add(successor, IN)
    later.send(b"!")
    epoll.wait(LONG)
    successor.receive(1)
    ends.warm_up(later, successor)
    exchange(later, successor)

    last = reuse(later, close, lambda: ends.tcp_socket(client, "a3"))
    last.do("connect", data=listener.address())
    pair = last, ends.accept(listener, "b3")
    ends.warm_up(*pair)
    exchange(*pair)
    successor.receive(1)


@connected(*CLOSES)
def a_pipe_takes_the_number_after(a, b, close):
    exchange(a, b)
    original, inlet = ends.pipe(b.puppet)
    outlet = reuse(b, close, original.dup)
    outlet.ready(IN)
    inlet.send(b"for the pipe", "write")
    outlet.ready(IN)
    outlet.receive(12, "read")
    a.receive(1)


@connected(*CLOSES)
def the_peer_sees_the_end_after(a, b, close):
    b.send(noise(1000))
    a.receive(500)
    b.close(close)
    a.receive(1000)


@connected("fork", "posix_spawn", uses_kernel=True)
def parent_and_child_take_turns_after(a, b, verb):
    a.send(noise(300))
    b.receive(100)
    child = b.held_by(b.puppet.beget(verb))
    child.receive(100)
    b.receive(100)
    for turn, sender in enumerate([child, b, child, b]):
        sender.send(noise(100, turn))
    a.receive(400)
    waiting = child.begin_receive(1).blocks()
    a.send(b"!")
    waiting.result()


@connected("parent", "child", uses_kernel=True)
def a_connection_outlives_the_close_of_the(a, b, first):
    exchange(a, b)
    child = b.held_by(b.puppet.beget("fork"))
    leaver, stayer = (b, child) if first == "parent" else (child, b)
    leaver.close()
    a.ready()
    exchange(a, stayer)
    stayer.close()
    a.receive(1)


@connected("kill", "exit", "exit_now")
def a_connection_outlives_a_child_s(a, b, death):
    child = b.held_by(b.puppet.beget("fork"))
    exchange(a, child)
    if death == "kill":
        child.begin_receive(1).blocks()
    child.puppet.end(death)
    a.ready()
    exchange(a, b)
    b.close()
    a.receive(1)


@connected()
def a_child_s_shutdown_and_mode_hold_for_its_parent(a, b):
    exchange(a, b)
    child = b.held_by(b.puppet.beget("fork"))
    child.set_blocking(False)
    b.receive(1)
    child.shutdown()
    a.receive(1)
    b.send(b"x", flags=socket.MSG_NOSIGNAL)


@connected(uses_kernel=True)
def a_child_inherits_an_epoll(a, b):
    epoll = Epoll(b.puppet).add(b, IN)
    child = b.puppet.beget("fork")
    waiting = epoll.begin_wait(LONG, by=child).blocks()
    a.send(b"!")
    waiting.result()
    b.held_by(child).receive(1)
    epoll.wait()


@connected(uses_kernel=True)
def a_vforked_child_closes_only_its_own_copy(a, b):
    exchange(a, b)
    b.puppet.beget("vfork", b.fd)
    exchange(a, b)
    b.close()
    a.receive(1)


@scenario("fork", "posix_spawn")
def workers_share_a_listener_after(client, server, verb):
    listener = ends.listen(server)
    for worker in [server.beget(verb), server.beget(verb), server]:
        pair = ends.dial(client, listener.address()), ends.accept(listener.held_by(worker))
        ends.warm_up(*pair)
        exchange(*pair)


@connected(needs_two_processes=True, uses_kernel=True)
def a_connection_outlives_exec(a, b):
    a.send(noise(300))
    b.receive(100)
    b.send(noise(100))
    b.puppet.exec()
    b.receive(200)
    b.send(noise(200))
    a.receive(300)
    a.puppet.exec()
    exchange(a, b)
    b.close()
    a.receive(1)


@connected(uses_kernel=True)
def a_child_serves_on_its_standard_input_after_exec(a, b):
    """As inetd's do."""
    a.send(noise(300))
    child = b.held_by(b.puppet.beget("fork"))
    b.close()
    standard = child.dup("dup2", 0)
    child.close()
    child.puppet.exec()
    standard.receive(300, "read")
    exchange(a, standard)
    child.puppet.end("exit")
    a.receive(1)


@connected()
def exec_closes_what_is_marked(a, b):
    exchange(a, b)
    b.do("fcntl", fcntl.F_SETFD, fcntl.FD_CLOEXEC)
    child = b.puppet.beget("fork")
    b.close()
    a.ready()
    child.exec()
    a.receive(1)


@connected()
def threads_send_and_receive_at_once(a, b):
    senders = [it.held_by(it.puppet.beget("thread")) for it in (a, b)]
    receiving = [it.begin_receive(4 * MIB, flags=socket.MSG_WAITALL) for it in (a, b)]
    sending = [it.begin_send(noise(4 * MIB, it.name)) for it in senders]
    for call in [*receiving, *sending]:
        call.result()


@connected("thread", "fork")
def no_byte_is_lost_or_doubled_among_each(a, b, verb):
    senders, receivers = ([it.held_by(it.puppet.beget(verb)) for _ in range(3)] for it in (a, b))
    for it in receivers:
        it.puppet.order("recv", it.fd, socket.MSG_WAITALL, size=MIB, wanted=RETURNED)
    sending = [it.begin_send(bytes([letter]) * MIB) for letter, it in enumerate(senders)]
    arrived = b"".join(it.puppet.answer().data for it in receivers)
    for call in sending:
        call.result()
    b.count(len(arrived))
    b.note("bytes of each sender", [arrived.count(it) for it in range(3)])


@connected()
def a_shutdown_wakes_another_thread(a, b):
    exchange(a, b)
    waiting = b.held_by(b.puppet.beget("thread")).begin_receive(1).blocks()
    b.shutdown(socket.SHUT_RDWR)
    waiting.result()


@connected()
def a_receive_outlives_another_thread_s_close(a, b):
    waiting = b.held_by(b.puppet.beget("thread")).begin_receive(1).blocks()
    b.close()
    a.send(b"!")
    waiting.result()
    a.receive(1)


@connected()
def two_threads_wait_for_one_socket(a, b):
    waiters = [b, b.held_by(b.puppet.beget("thread"))]
    waiting = [ends.begin_wait([it], IN, LONG).blocks() for it in waiters]
    a.send(b"!")
    for call in waiting:
        call.result()
    b.receive(1)
