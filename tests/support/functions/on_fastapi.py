import asyncio
import hashlib
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse


@asynccontextmanager
async def lifespan(_):
    yield {"word": "started"}


app = FastAPI(lifespan=lifespan)


@app.get("/items/{name}")
def item(name: str, count: int, request: Request):
    assert request.state.word == "started"
    response = JSONResponse({"name": name, "count": count}, 201)
    for cookie in "ab":
        response.set_cookie(cookie, "1")
    return response


@app.post("/digest")
async def digest(request: Request):
    found = hashlib.sha256()
    async for piece in request.stream():
        found.update(piece)
    return found.hexdigest()


@app.get("/zeros")
def zeros(mib: int):
    async def pieces():
        for _ in range(mib):
            yield bytes(1 << 20)

    return StreamingResponse(pieces())


told = asyncio.Event()


@app.get("/events")
def events():
    async def pieces():
        yield "data: first\n\n"
        await told.wait()
        told.clear()
        yield "data: second\n\n"

    return StreamingResponse(pieces(), media_type="text/event-stream")


@app.get("/tell")
async def tell():
    told.set()


@app.get("/broken")
def broken():
    raise ValueError("a secret")
