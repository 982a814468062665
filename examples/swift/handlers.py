"""Two handlers that keep nothing themselves, and pay nothing to set RDMA up."""

from offpath.function import Context, HttpRequest, Response

#: A note's room in the store: its length, then its bytes.
SLOT, PREFIX = 4096, 2
NOTES = 256


def notes(event: HttpRequest, context: Context) -> bytes | Response:
    """PUT /notes/N is one WRITE, and GET one READ."""
    mr, qp = context.mr, context.qps[0]
    name = event.path.removeprefix("/notes/")
    if name not in map(str, range(NOTES)):
        return Response(f"notes are numbered 0 to {NOTES - 1}\n", 404)
    if event.method == "GET":
        qp.read(mr, SLOT, at=int(name) * SLOT).wait()
        return bytes(mr.buffer[PREFIX : PREFIX + int.from_bytes(mr.buffer[:PREFIX], "little")])
    note = len(event.body).to_bytes(PREFIX, "little") + event.body
    if len(note) > SLOT:
        return Response(f"a note has at most {SLOT - PREFIX} bytes\n", 413)
    mr.buffer[: len(note)] = note
    qp.write(mr, len(note), at=int(name) * SLOT).wait()
    return Response(status=204)


def echo(event: HttpRequest, context: Context) -> bytes:
    """SENDs the body to the store, which sends it back."""
    mr, qp, length = context.mr, context.qps[0], len(event.body)
    mr.buffer[:length] = event.body
    inbox = context.pd.register(mr.length)
    answer = qp.receive(inbox, inbox.length)
    qp.send(mr, length).wait()
    return bytes(inbox.buffer[: answer.wait()])
