"""A function that evaluates the Python expression in each request, and answers with the outcome."""

import asyncio
import inspect
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from offpath.function import Function, Response

function = Function()
NAMES = {it.__name__: it for it in (asyncio, os, subprocess, sys, time, Path)}


async def handle(request):
    is_http = request.caller == "gateway"
    source = request.http().body if is_http else bytes(request.payload)
    try:
        value = eval(source.decode(), {**NAMES, "function": function, "request": request})
        value = await value if inspect.isawaitable(value) else value
    except OSError as error:
        value = type(error).__name__
    text = json.dumps(value, default=lambda it: bytes(it).decode())
    return Response(text) if is_http else text


function.serve(handle)
