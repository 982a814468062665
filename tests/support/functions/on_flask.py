import hashlib
import threading

from flask import Flask, jsonify, request

app = Flask(__name__)
told = threading.Semaphore(0)


@app.get("/items/<name>")
def item(name):
    response = jsonify(name=name, count=int(request.args["count"]))
    for cookie in "ab":
        response.set_cookie(cookie, "1")
    return response, 201


@app.post("/digest")
def digest():
    found = hashlib.sha256()
    while piece := request.stream.read(1 << 16):
        found.update(piece)
    return jsonify(found.hexdigest())


@app.get("/zeros")
def zeros():
    return (bytes(1 << 20) for _ in range(int(request.args["mib"])))


@app.get("/events")
def events():
    def pieces():
        yield "data: first\n\n"
        told.acquire()
        yield "data: second\n\n"

    return pieces(), {"Content-Type": "text/event-stream"}


@app.get("/tell")
def tell():
    told.release()
    return ""


@app.get("/broken")
def broken():
    raise ValueError("a secret")
