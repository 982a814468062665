"""`offpath dashboard`."""

import fcntl
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from http.server import HTTPServer
from pathlib import Path
from typing import TypeVar

from offpath.base import discovery
from offpath.base.errors import OffpathError, UsageError
from offpath.base.inbox import Inbox
from offpath.base.processes import POLL_S
from offpath.dashboard import hops, prometheus, provisioning
from offpath.dashboard.grafana import Grafana
from offpath.dashboard.live_report import LiveReport
from offpath.dashboard.servers import Servers
from offpath.results.store import Run
from offpath.runner import live

WATCH_S = 1.0
Served = TypeVar("Served", bound=HTTPServer)


def _say(text: str) -> None:
    print(f"offpath: {text}", file=sys.stderr, flush=True)


@contextmanager
def _alone() -> Iterator[None]:
    """Runs send their samples to one dashboard, so a second would stay empty."""
    handle = os.open(discovery.folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OffpathError(
                "a dashboard is already running; use it, stop it, or keep this one apart with "
                "OFFPATH_DASHBOARD_DIR and other ports"
            ) from None
        yield
    finally:
        os.close(handle)


def _find_grafana() -> Grafana | None:
    try:
        return Grafana.find()
    except OffpathError as error:
        _say(f"serving the live report, as {error}")
        return None


@contextmanager
def _serving(server: Served) -> Iterator[Served]:
    with server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def _replay(runs: Sequence[Path], inbox: Inbox, servers: Servers) -> None:
    # They are for this dashboard, wherever new runs are told to send their samples.
    if elsewhere := os.environ.pop("OFFPATH_PROMETHEUS", None):
        _say(f"OFFPATH_PROMETHEUS is set, so new runs go to {elsewhere}; unset it to see them here")
    for directory in runs:
        if not live.replay(directory):
            raise OffpathError(f"Prometheus did not take all of {directory}")
        while inbox.backlog:
            servers.check()
            time.sleep(POLL_S)
        _say(f"showing {directory}")


def _stop_requests() -> int:
    """A descriptor that becomes readable, where a signal would have raised KeyboardInterrupt.

    Raised within `Popen.poll`, that can leave a lock held, and the wait for the server never ends.
    """
    heard, tell = os.pipe()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.default_int_handler:
            signal.signal(number, lambda *_: os.write(tell, b"."))
    return heard


def serve(
    runs: Sequence[Path],
    experiment_files: Sequence[Path],
    port: int,
    prometheus_port: int,
    scraped: Sequence[str] = (),
) -> None:
    """Until SIGINT, SIGTERM or SIGHUP."""
    if port == prometheus_port != 0:
        raise UsageError(f"Grafana and Prometheus cannot both have port {port}; change one")
    for directory in runs:
        Run.open(directory)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    with suppress(KeyboardInterrupt), _alone(), _serving(Inbox(0)) as inbox, Servers() as servers:
        dashboards = servers.folder / "dashboards"
        provisioning.export(dashboards, experiment_files)
        prometheus_port = servers.reserve(prometheus_port, "--prometheus-port")
        source = prometheus.server(servers.folder, prometheus_port, inbox.server_port, scraped)
        wanted, port = [source], servers.reserve(port, "--port")
        if grafana := _find_grafana():
            wanted.append(grafana.server(servers.folder, port, dashboards, source.url))
        urls = {it.name: it.url for it in wanted}
        if not grafana:
            page = LiveReport(port, servers.folder, runs[-1] if runs else None)
            urls["Report"] = servers.enter_context(_serving(page)).url
        for server in wanted:
            servers.start(server)
        threading.Thread(target=hops.feed, args=[inbox], daemon=True).start()
        with discovery.publish(inbox.url):
            _replay(runs, inbox, servers)
            stop = _stop_requests()
            print("\n".join(f"{name}: {url}" for name, url in urls.items()), flush=True)
            while not select.select([stop], [], [], WATCH_S)[0]:
                discovery.prune()
                servers.check()
