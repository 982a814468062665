"""Usage: handlers_client.py HOST:PORT PAUSE FUNCTION...

Calls each function once the app is at rest, and prints a line of JSON about it. This file is copied
to the app's machine, so that both read one clock.
"""

import json
import os
import socket
import sys
import time

TIME_LIMIT_S = 60


def is_at_rest() -> bool:
    with os.popen("offpathd status") as answer:
        functions = json.load(answer)["elastic"]
    changing = sum(it["starting"] + it["stopping"] for it in functions)
    return not changing and all(it["start"] == "fork" or not it["serving"] for it in functions)


def await_rest() -> None:
    give_up = time.monotonic() + TIME_LIMIT_S
    while not is_at_rest():
        if time.monotonic() > give_up:
            sys.exit(f"the app did not scale back in {TIME_LIMIT_S} s")
        time.sleep(0.05)


def call(host: bytes, port: int, function: str) -> dict[str, object]:
    request = f"GET /{function} HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n".encode()
    with socket.socket() as connection:
        connection.connect((host, port))
        asked_ns = time.monotonic_ns()
        connection.sendall(request)
        head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        return {"error": body.decode(errors="replace").strip() or "there was no answer"}
    return {"asked_ns": asked_ns, **json.loads(body)}


def main() -> None:
    address, pause, *functions = sys.argv[1:]
    host, _, port = address.rpartition(":")
    for previous, function in zip(["", *functions], functions, strict=False):
        # A fork leaves the number of replicas as it is.
        if not previous.endswith("-fork"):
            await_rest()
        time.sleep(float(pause))
        print(json.dumps(call(host.encode(), int(port), function)))


if __name__ == "__main__":
    main()
