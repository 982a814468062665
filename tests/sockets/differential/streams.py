"""Moving bytes: blocking or not, by vectors, with peeks and timeouts, from files and pipes."""

import fcntl
import os
import signal
import socket
from socket import MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL

from differential import ends
from differential.ends import BRIEF, IN, LONG, OUT, exchange, noise, relay
from differential.scenarios import connected

MIB = 1 << 20
#: More than the kernel's buffers hold while nobody reads.
FLOOD = 6 * MIB
SA_RESTART = 0x10000000


@connected()
def every_send_meets_every_receive(a, b):
    for send in ends.SENDS:
        for receive in ends.RECEIVES:
            a.send(noise(1001, send + receive), send)
            b.receive(1001, receive)
            a, b = b, a


@connected()
def writes_merge_and_reads_split(a, b):
    for size in (1, 2, 4093, 4096, 4097, 7):
        a.send(noise(size))
    for size in (5, 4096, 1, 8000, 194):
        b.unread()
        b.receive(size)
    b.receive(1, flags=MSG_DONTWAIT)


@connected()
def empty_transfers(a, b):
    for verb in ("write", "writev", "send", "sendmsg"):
        a.do(verb)
    b.ready()
    b.do("read")
    b.do("readv")
    a.send(b"x")
    b.do("recv")
    b.receive(1)


@connected("read", "readv", "recv", "recvmsg", "read_chk", "recv_chk", "recvfrom_chk")
def a_blocked_receive_wakes(a, b, verb):
    waiting = b.begin_receive(100, verb).blocks()
    a.send(b"!")
    waiting.result()


@connected("write", "writev", "sendmsg")
def a_blocking_send_takes_everything(a, b, verb):
    sending = a.begin_send(noise(FLOOD), verb)
    b.receive(FLOOD)
    sending.result()


@connected()
def waitall_gathers_pieces(a, b):
    waiting = b.begin_receive(300, flags=MSG_WAITALL)
    for piece in range(3):
        waiting.blocks()
        a.send(noise(100, piece))
    waiting.result()
    waiting = b.begin_receive(300, "recvmsg", MSG_WAITALL)
    a.send(noise(100))
    waiting.blocks()
    a.shutdown()
    waiting.result()


@connected("fcntl", "fcntl64", "ioctl")
def non_blocking_mode_comes_and_goes(a, b, verb):
    b.set_blocking(False, verb)
    b.do("fcntl", fcntl.F_GETFL)
    for receive in ends.RECEIVES:
        b.receive(1, receive)
    a.send(noise(10))
    b.receive(20)
    b.set_blocking(True, verb)
    waiting = b.begin_receive(1).blocks()
    a.send(b"!")
    waiting.result()


@connected()
def a_full_connection_pushes_back(a, b):
    sent = a.fill()
    a.ready(OUT)
    b.send(noise(100))
    a.receive(100)
    b.expect(sent)
    a.ready(OUT, LONG)
    exchange(a, b)


@connected()
def a_blocked_send_wakes(a, b):
    sent = a.fill()
    sending = a.begin_send(noise(FLOOD)).blocks()
    b.expect(sent + noise(FLOOD))
    sending.result()


@connected()
def peeking_consumes_nothing(a, b):
    b.receive_once(10, flags=MSG_PEEK | MSG_DONTWAIT)
    waiting = b.begin_receive(10, flags=MSG_PEEK).blocks()
    a.send(b"!")
    waiting.result()
    a.send(noise(20_000))
    for verb in ends.RECEIVES_WITH_FLAGS:
        b.receive_once(15_000, verb, MSG_PEEK | MSG_WAITALL)
    b.unread()
    b.receive(5000)
    b.receive_once(15_001, flags=MSG_PEEK | MSG_WAITALL)
    b.ready()
    b.receive(15_001)
    a.shutdown()
    b.receive_once(1, flags=MSG_PEEK)


@connected()
def msg_trunc_discards(a, b):
    a.send(noise(100))
    b.do("recv", int(socket.MSG_TRUNC), size=60)
    b.receive(40)


@connected()
def a_receive_times_out(a, b):
    b.set_timeout(socket.SO_RCVTIMEO, BRIEF)
    for verb in ("read", "recv", "recvmsg"):
        b.receive(1, verb)
    a.send(noise(10))
    b.ready(IN, LONG)
    b.receive_once(20, flags=MSG_WAITALL)
    b.set_timeout(socket.SO_RCVTIMEO, 0)
    waiting = b.begin_receive(1).blocks()
    a.send(b"!")
    waiting.result()


@connected()
def a_send_times_out(a, b):
    sent = a.fill()
    a.set_timeout(socket.SO_SNDTIMEO, BRIEF)
    chunk = noise(MIB)
    while not (answer := a.puppet.call("send", a.fd, data=chunk)).error:
        sent += chunk[: answer.result]
    a.note("send until it fails", answer)
    b.expect(sent)


@connected("interrupts", "restarts")
def a_signal(a, b, effect):
    helper = b.puppet.beget("thread")
    b.puppet.must("catch", signal.SIGUSR1, SA_RESTART * (effect == "restarts"))
    waiting = b.begin_receive(1).blocks()
    b.puppet.interrupt(by=helper)
    if effect == "restarts":
        waiting.blocks()
        a.send(b"!")
    waiting.result()
    exchange(a, b)


@connected("sendfile", "sendfile64")
def from_a_file_by(a, b, verb):
    source = ends.file(a.puppet, noise(30_000))
    a.send(b"head")
    relay(verb, source, a, 10_000, offset=5000)
    source.do("lseek", 0, os.SEEK_CUR)
    relay(verb, source, a, 12_000)
    source.do("lseek", 0, os.SEEK_CUR)
    relay(verb, source, a, 1000, offset=29_500)
    a.send(b"tail")
    b.receive(22_508)


@connected()
def a_large_file_fills_a_non_blocking_socket(a, b):
    data = noise(FLOOD)
    source, arrived = ends.file(a.puppet, data), 0
    a.set_blocking(False)
    while arrived < FLOOD:
        # Whatever is taken from the file must arrive, even if the call is cut short.
        a.puppet.call("sendfile", a.fd, source.fd, FLOOD)
        taken = a.puppet.must("lseek", source.fd, 0, os.SEEK_CUR).result
        if b.gather(taken - arrived) != (data[arrived:taken], None):
            break
        arrived = taken
    b.note("the file", f"intact for {arrived} bytes")


@connected()
def splice_from_a_pipe(a, b):
    outlet, inlet = ends.pipe(a.puppet)
    inlet.send(noise(20_000), "write")
    a.send(b"head")
    relay("splice", outlet, a, 15_000)
    relay("splice", outlet, a, 15_000, os.SPLICE_F_NONBLOCK)
    inlet.close()
    relay("splice", outlet, a, 1)
    a.send(b"tail")
    b.receive(20_008)


@connected()
def splice_into_a_pipe(a, b):
    outlet, inlet = ends.pipe(b.puppet)
    a.send(noise(20_000))
    b.receive(100)
    relay("splice", b, inlet, 15_000)
    outlet.receive(15_000, "read")
    b.receive(900)
    b.set_blocking(False)
    relay("splice", b, inlet, 15_000, os.SPLICE_F_NONBLOCK)
    outlet.receive(4000, "read")
    a.shutdown()
    b.ready(IN, LONG)
    relay("splice", b, inlet, 1)


@connected()
def splice_into_a_full_pipe_loses_nothing(a, b):
    outlet, inlet = ends.pipe(b.puppet)
    room = inlet.do("fcntl", fcntl.F_SETPIPE_SZ, 1).result
    inlet.send(bytes(room), "write")
    a.send(noise(1000))
    b.ready(IN, LONG)
    relay("splice", b, inlet, 1000, os.SPLICE_F_NONBLOCK)
    outlet.receive(room, "read")
    b.receive(1000)


@connected()
def splice_into_a_full_socket_loses_nothing(a, b):
    outlet, inlet = ends.pipe(a.puppet)
    a.set_blocking(False)
    sent, piece = a.fill(), noise(30_000)
    while True:
        a.puppet.must("write", inlet.fd, data=piece)
        sent += piece
        if a.puppet.call("splice", a.fd, outlet.fd, len(piece)).result < len(piece):
            break
    a.puppet.must("close", inlet.fd)
    left, _ = outlet.gather(len(piece), "read")
    a.shutdown()
    b.note("all but what the pipe kept", b.gather(len(sent))[0] + left == sent)
