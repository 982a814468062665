"""Clients that come and go, each a wrk of its own, and their rate over time."""

import json
import math
import time
from collections import Counter
from importlib.resources import files

from offpath.targets import Target


class Crowd:
    """Its time is counted in intervals, from when it is made."""

    def __init__(self, target: Target, url: str, interval: float) -> None:
        self._target, self._url, self._interval = target, url, interval
        self._script = target.write(
            "crowd.lua", files(__package__).joinpath("crowd.lua").read_text()
        )
        #: The interval in which each client joined, by its name.
        self._clients: dict[str, int] = {}
        self._began = time.monotonic()

    def join(self, connections: int, seconds: float) -> None:
        """Starts a client that keeps its connections busy. wrk stays for whole seconds."""
        name = f"client{len(self._clients) + 1}"
        command = ["wrk", "-t1", f"-c{connections}", f"-d{math.ceil(seconds)}", "-s", self._script]
        self._target.start(name, [*command, self._url, "--", str(self._interval)])
        self._clients[name] = round((time.monotonic() - self._began) / self._interval)

    def await_end_of(self, interval: int) -> None:
        time.sleep(max(0, self._began + (interval + 1) * self._interval - time.monotonic()))

    def disperse(self) -> tuple[Counter[int], int]:
        """Waits for all to leave. Returns the requests of each interval, and how many failed."""
        requests, errors = Counter[int](), 0
        for name, joined in self._clients.items():
            result = json.loads(self._target.await_output(name, r"\nresult: (.*)\n"))
            self._target.stop(name)
            requests.update(dict(enumerate(result["counts"], start=joined)))
            errors += result["errors"]
        return requests, errors
