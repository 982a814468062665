"""A function that does what the path of its request says: `/NAME/ACTION?QUERY`."""

import asyncio
import json
import os
import subprocess
import sys
import threading

import intruder

from offpath.function import CallError, Function, Response

function = Function()
messages = []
hoard = []


async def outcome(call):
    try:
        return bytes(await call).decode()
    except CallError as error:
        return error.status.name


async def from_function(request):
    """A payload is `NEXT,NEXT,...;TEXT`, and is passed along that chain."""
    if not request.wants_reply:
        return messages.append([request.caller, bytes(request.payload).decode()])
    chain, _, text = bytes(request.payload).partition(b";")
    if chain:
        name, _, rest = chain.partition(b",")
        return await function.call(name.decode(), rest + b";" + text)
    if text == b"stall":
        await asyncio.sleep(1)
    return str(round(request.time_left)) if text == b"time left" else text


def in_child(peer):
    """What a forked child gets from its parent's attachment, and then from its own."""
    reader, writer = os.pipe()
    held = function.alloc().append("parent's")
    if (child := os.fork()) == 0:
        try:
            function.call(peer, ";no").wait()
        except CallError as error:
            held.free()
            own = bytes(Function().call(peer, ";child").wait()).decode()
            os.write(writer, f"{error.status.name} {own}".encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with os.fdopen(reader) as report:
        return [report.read(), bytes(held).decode(), len(function.alloc().append("other"))]


def misuse():
    def error_of(action):
        try:
            action()
        except (CallError, RuntimeError, TypeError, ValueError) as error:
            errors.append(getattr(getattr(error, "status", None), "name", type(error).__name__))

    errors = []
    buffer = function.alloc().append("abc")
    view = buffer.view()
    view[0] = ord("x")
    errors.append(bytes(buffer).decode())
    error_of(lambda: buffer.resize(buffer.capacity + 1))
    error_of(lambda: function.call("nobody", buffer))
    error_of(lambda: buffer.append(7))
    thread = threading.Thread(target=error_of, args=[lambda: len(buffer)])
    thread.start()
    thread.join()
    function.send("back", buffer)
    error_of(lambda: bytes(buffer))
    error_of(lambda: view[0])
    return errors


async def handle(request):
    if request.caller != "gateway":
        return await from_function(request)
    http = request.http()
    match http.path.split("/")[2]:
        case "echo":
            return Response(http.body or http.query)
        case "sleep":
            await asyncio.sleep(float(http.query))
            return Response(f"slept {http.query}")
        case "relay":
            name, _, rest = http.query.partition(",")
            return Response(await function.call(name, rest.encode() + b";" + http.body))
        case "zeros":
            return Response(bytes(int(http.query)))
        case "raise":
            raise RuntimeError("this traceback is part of the test")
        case "raw":
            return b"not a response"
        case "exit":
            sys.stdout.flush()
            os._exit(int(http.query))
        case "hoard":
            while True:
                hoard.append(function.alloc())
        case "release":
            result = hoard.clear()
        case "header":
            result = http.headers.get_all(http.query)
        case "call":
            calls = [function.call(*arguments) for arguments in json.loads(http.body)]
            result = await asyncio.gather(*map(outcome, calls))
        case "join":
            calls = (function.call(*arguments) for arguments in json.loads(http.body))
            result = [bytes(reply).decode() for reply in function.join(calls)]
        case "send":
            result = await outcome(function.send(*json.loads(http.body)))
        case "messages":
            result = messages
        case "environment":
            result = dict(os.environ)
        case "offpathd":
            done = subprocess.run(["offpathd", *json.loads(http.body)], capture_output=True)
            result = [done.returncode, done.stderr.decode()]
        case "fork":
            result = in_child(http.query)
        case "misuse":
            result = misuse()
        case "intrude":
            result = intruder.survey(json.loads(http.body))
    return Response(json.dumps(result))


function.serve(handle)
