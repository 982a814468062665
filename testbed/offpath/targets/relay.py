"""Lets Prometheus, which cannot reach other machines, scrape an app's part on each."""

import json
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from offpath.base import discovery
from offpath.base.errors import OffpathError
from offpath.base.hop_metrics import HopTotals
from offpath.base.parts import Ask
from offpath.base.traces import Trace
from offpath.targets.local import LOOPBACK

#: Each scrape starts a process, perhaps under emulation.
INTERVAL_S = 5


class Relay:
    def __init__(
        self, app: str, parts: Mapping[str, Ask], traces: Callable[[], list[Trace]] | None = None
    ) -> None:
        """`parts` are by machine, and each is served at `/MACHINE`. So are the hops of `traces`."""
        totals = HopTotals(app)

        def hops(_: object) -> tuple[int, str]:
            totals.update(traces() if traces else ())
            return 0, "".join(totals.lines(time.time_ns() // 1_000_000))

        parts = {**parts, **({"_hops": hops} if traces else {})}

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                code, text = 1, "the machine does not answer\n"
                with suppress(KeyError, OffpathError):
                    code, text = parts[self.path[1:]](["metrics"])
                with suppress(OSError):
                    self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if code else HTTPStatus.OK)
                    self.send_header("Content-Type", "text/plain; version=0.0.4")
                    self.end_headers()
                    self.wfile.write(text.encode())

            def log_message(self, format: str, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer((LOOPBACK, 0), Handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.address = f"{LOOPBACK}:{self._server.server_port}"
        timing = dict.fromkeys(["__scrape_interval__", "__scrape_timeout__"], f"{INTERVAL_S}s")
        labels = [{"app": app, "instance": it, "__metrics_path__": f"/{it}"} for it in parts]
        groups = [{"targets": [self.address], "labels": it | timing} for it in labels]
        self._announcement = discovery.announcement(app)
        if self._announcement:
            with suppress(OSError):
                partial = self._announcement.with_suffix(".partial")
                partial.write_text(json.dumps(groups))
                partial.replace(self._announcement)

    def close(self) -> None:
        if self._announcement:
            self._announcement.unlink(missing_ok=True)
        self._server.shutdown()
        self._server.server_close()
