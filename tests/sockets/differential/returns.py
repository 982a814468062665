"""What shared memory cannot serve, begun while bytes wait there: the stream must stay whole."""

import socket
import struct
import uuid
from functools import partial

from differential import ends
from differential.ends import EDGE, IN, INT, LONG, MODIFY, ONE_SHOT, End, Epoll, exchange, noise
from differential.scenarios import connected, scenario

returning = partial(connected, uses_kernel=True)
#: For what the library cannot see, and only the broker notices.
stalling = partial(returning, stall="20ms")
SMALL_BUFFER = 16 << 10
WRITES = ["fwrite", "dprintf", "pwritev2", "aio_write", "write_by_number", "write_unseen"]
READS = ["fread", "preadv2", "aio_read", "read_by_number"]


@returning(*WRITES)
def between_two_sends_comes(a, b, verb):
    for _ in range(2):
        a.send(b"HEAD,")
        a.send(b"BODY 1.5", verb)
        a.send(b",END")
        b.receive(17)
        exchange(a, b)


@returning()
def standard_output_becomes_the_connection(a, b):
    a.send(b"HEAD,")
    a.dup("dup2", 1).send(b"BODY", "fwrite")
    a.send(b",END")
    b.receive(13)


@returning("fwrite", "write_unseen")
def more_than_the_kernel_holds_comes_before(a, b, verb):
    sent = a.fill()
    sending = a.begin_send(b"BODY", verb)
    b.expect(sent + b"BODY")
    sending.result()
    exchange(a, b)


@returning(*READS)
def between_two_receives_comes(a, b, verb):
    a.send(noise(300))
    b.receive(100)
    b.receive(100, verb)
    b.receive(100)
    exchange(a, b)


@stalling()
def a_read_is_unseen(a, b):
    a.send(noise(300))
    b.receive(100)
    b.receive(100, "read_unseen")
    b.receive(100)
    exchange(a, b)


@stalling("poll_unseen", "poll_by_number")
def a_program_waits_by(a, b, verb):
    for _ in range(3):
        waiting = ends.begin_wait([b], IN, LONG, verb).blocks()
        a.send(b"!")
        waiting.result()
        b.receive(1)


@returning("stays", "closes", "exit", needs_two_processes=True)
def a_program_without_the_library_inherits_while_the_peer(a, b, then):
    a.send(noise(50_000))
    b.receive(100)
    b.send(b"before,")
    if then != "stays":
        a.receive(7)
        a.close() if then == "closes" else a.puppet.end(then)
    b.puppet.exec("exec_plain")
    b.receive(49_900)
    if then == "stays":
        b.send(b"after")
        a.receive(12)
        a.close()
    b.receive(1)


@returning(needs_two_processes=True)
def a_program_without_the_library_reads_more_than_the_kernel_holds(a, b):
    sent = a.fill()
    b.puppet.exec("exec_plain")
    a.puppet.order("close", a.fd)
    b.expect(sent)
    b.receive(1)


@returning("plain", "preloaded")
def a_connection_is_sent_to_a_program_that_is(a, b, kind):
    worker = b.puppet.theatre.hire("worker", b.puppet.machine, is_plain=kind == "plain")
    address = struct.pack("H", socket.AF_UNIX) + f"\0{uuid.uuid4()}".encode()
    door, line = (
        it.must("socket", socket.AF_UNIX, socket.SOCK_DGRAM).result for it in (worker, b.puppet)
    )
    worker.must("bind", door, data=address)
    b.puppet.must("connect", line, data=address)
    a.send(noise(300))
    b.receive(100)
    b.send(b"before,")
    b.puppet.must("pass", line, b.fd)
    b.close()
    passed = End(worker, worker.must("pass", door, -1).result, "passed")
    passed.receive(200)
    passed.send(b"after")
    a.receive(12)


@returning(0, 1, needs_two_processes=True)
def a_program_confines_itself(a, b, how):
    a.send(noise(300))
    b.receive(100)
    b.send(b"before,")
    b.puppet.must("confine", how)
    b.receive(200, "read")
    for _ in range(100):
        b.send(b"after", "write")
        a.send(b"!")
        b.receive(1, "read")
    b.close()
    a.receive(1000)


@scenario("before", "after", "on_the_listener", uses_kernel=True)
def a_writer_stays_within_buffers_that_are_set(client, server, when):
    size, listener = INT.pack(SMALL_BUFFER), ends.listen(server)
    if when == "on_the_listener":
        listener.set_option(socket.SO_RCVBUF, size)
    a, b = ends.dial(client, listener.address()), ends.accept(listener)
    if when == "after":
        ends.warm_up(a, b)
    if when != "on_the_listener":
        b.set_option(socket.SO_RCVBUF, size)
    a.set_option(socket.SO_SNDBUF, size)
    for _ in range(100):
        exchange(a, b, 10)
    sent = a.fill()
    a.note("is ahead by little", len(sent) < 16 * SMALL_BUFFER)
    b.expect(sent)


@returning()
def a_low_water_mark_holds(a, b):
    b.set_option(socket.SO_RCVLOWAT, INT.pack(10))
    a.send(noise(5))
    b.ready(IN, ends.BRIEF)
    a.send(noise(5))
    b.ready(IN, LONG)
    b.receive(10)


@returning()
def urgent_data_keeps_its_place(a, b):
    a.send(b"before")
    a.send(b"!", flags=socket.MSG_OOB)
    a.send(b"after")
    b.ready(ends.EVERYTHING, LONG)
    b.receive(1, flags=socket.MSG_OOB)
    b.receive(11)


@scenario("level", "edge", uses_kernel=True, stall="20ms")
def a_registration_goes_to_shared_memory_and_back_twice_by(client, server, trigger):
    a, b = ends.connect(client, server, is_cold=True)
    epoll = Epoll(server).add(b, IN | EDGE * (trigger == "edge"))
    for _ in range(2):
        epoll.wait()
        ends.warm_up(a, b)
        epoll.add(b, IN).wait()
        a.send(noise(100))
        # Long enough for the broker to return it.
        a.ready(IN, 150)
        epoll.wait(LONG)
        b.receive(100)


@returning()
def a_spent_one_shot_stays_spent_after_a_return(a, b):
    epoll = Epoll(b.puppet).add(b, IN | ONE_SHOT)
    a.send(noise(10))
    epoll.wait(LONG)
    b.send(b"1.5", "dprintf")
    b.receive(10)
    a.shutdown()
    b.receive(1)
    epoll.add(b, IN).wait(ends.BRIEF)
    epoll.control(MODIFY, b, IN | ONE_SHOT).wait()
    epoll.wait()
