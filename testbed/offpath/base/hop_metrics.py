"""An app's traces, summed as Prometheus counters."""

from collections import Counter
from collections.abc import Iterable, Iterator

from offpath.base.exposition import line
from offpath.base.traces import Trace

#: Asking for traces takes a process on each machine.
INTERVAL_S = 5


class HopTotals:
    def __init__(self, app: str) -> None:
        self._app = app
        self._seen: set[tuple[str, int]] = set()
        self._requests: Counter[str] = Counter()
        self._nanoseconds: Counter[tuple[str, str]] = Counter()

    def update(self, latest: Iterable[Trace]) -> None:
        """With all that the app still has, of which some have been counted."""
        traces = {(it.id, it.unix_ns): it for it in latest}
        for trace in (traces[it] for it in traces.keys() - self._seen):
            route = trace.root.name
            self._requests[route] += 1
            self._nanoseconds.update({(route, hop): ns for hop, ns in trace.time_by_kind().items()})
        self._seen = set(traces)

    def lines(self, milliseconds: int) -> Iterator[str]:
        for route, count in self._requests.items():
            labels = {"app": self._app, "route": route}
            yield line("offpath_traced_requests_total", labels, count, milliseconds)
        for (route, hop), nanoseconds in self._nanoseconds.items():
            labels = {"app": self._app, "route": route, "hop": hop}
            yield line("offpath_hop_seconds_total", labels, nanoseconds / 1e9, milliseconds)
