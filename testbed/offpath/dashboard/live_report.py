"""The latest run's report on loopback, with the samples of the experiment that is under way."""

import importlib
import os
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Lock
from typing import Any

from offpath.base import discovery, inbox
from offpath.base.errors import OffpathError
from offpath.dashboard.servers import LOOPBACK
from offpath.results import datafile, defaults, report, store, style
from offpath.results.columns import Columns
from offpath.results.samples import Samples

#: While a run goes on, and while the page waits for the next.
REFRESH_S, IDLE_REFRESH_S = 2, 15
#: Of one core. Drawing must not disturb what it draws.
MOST_CPU = 0.05
NO_RUN = f"""<!doctype html><meta charset="utf-8"><meta http-equiv="refresh" content="{REFRESH_S}">
<title>Offpath</title><p>The report of your next <code>offpath run</code> will appear here."""


class LiveReport(ThreadingHTTPServer):
    def __init__(self, port: int, scratch: Path, stored: Path | None) -> None:
        """It shows the `stored` run until a new one starts."""
        super().__init__((LOOPBACK, port), _Handler)
        self.url = f"http://{LOOPBACK}:{self.server_port}"
        self._scratch, self._stored, self._earlier = scratch, stored, discovery.latest_run()
        self._lock = Lock()
        self._drawn: dict[str, Any] = {}
        self._drawn_from: Path | None = None
        self._next_drawing = 0.0
        # It takes longer than several drawings.
        importlib.import_module("matplotlib.figure")

    def _under_way(self, folder: Path) -> dict[str, Any]:
        if folder == self._drawn_from and time.monotonic() < self._next_drawing:
            return self._drawn
        known = store.read_json(folder / store.UNDER_WAY)
        columns = Columns(known["axes"], known["measures"])
        samples = Samples(datafile.read(folder / store.DATA, known["columns"], False, columns))
        if samples and (folder, len(samples)) != (self._drawn_from, self._drawn.get("samples")):
            began, view = time.thread_time(), defaults.View(samples, columns, known["labels"])
            style.save(view.plot, self._scratch / "under-way", ["svg"])
            figure = report.embed(self._scratch / "under-way.svg", "image/svg+xml")
            self._drawn = {"id": known["id"], "samples": len(samples), "figure": figure}
            self._drawn["table"], self._drawn_from = view.table(), folder
            self._next_drawing = time.monotonic() + (time.thread_time() - began) / MOST_CPU
        return self._drawn if folder == self._drawn_from else {}

    def page(self) -> str:
        latest = discovery.latest_run()
        if not (directory := self._stored if self._stored and latest == self._earlier else latest):
            return NO_RUN
        run, under_way = store.Run.open(directory), {}
        unfinished = [run.directory / it for it in run.ids if not run.result(it)]
        for folder in unfinished:
            # It has no sample yet, or has just ended.
            with self._lock, suppress(OffpathError):
                under_way = self._under_way(folder)
        refresh = REFRESH_S if unfinished else IDLE_REFRESH_S
        return report.page(run, refresh=refresh, under_way=under_way)


class _Handler(BaseHTTPRequestHandler):
    server: LiveReport
    timeout = 60

    def _answer(self) -> tuple[HTTPStatus, str]:
        # A web page could give its own name this address, and a run may be private to its user.
        is_meant = self.headers.get("Host", "").partition(":")[0] in {LOOPBACK, "localhost"}
        if not is_meant or inbox.owner(self.connection) not in {0, os.geteuid()}:
            return HTTPStatus.FORBIDDEN, f"only its own user may read this, at {self.server.url}"
        if self.path != "/":
            return HTTPStatus.NOT_FOUND, f"the report is at {self.server.url}"
        try:
            return HTTPStatus.OK, self.server.page()
        except OffpathError as error:
            return HTTPStatus.INTERNAL_SERVER_ERROR, str(error)

    def do_GET(self) -> None:
        status, text = self._answer()
        kind = "html" if status == HTTPStatus.OK else "plain"
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Type", f"text/{kind}; charset=utf-8")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(text.encode(errors="backslashreplace"))

    def log_message(self, *_: object) -> None:
        pass
