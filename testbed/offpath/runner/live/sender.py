"""Carries points to whichever Prometheus there is, in the background."""

import sys
import threading
import time
from collections import deque
from dataclasses import replace

from offpath.base import discovery
from offpath.runner.live import delivery
from offpath.runner.live.remote_write import Labels, Point

INTERVAL_S = 0.25
#: Between looks for a dashboard that is not there.
RETRY_S = 1.0
BATCH = 2000
#: Kept for a dashboard that starts late. Older ones are in the run directory all the same.
BACKLOG = 200_000
#: Prometheus refuses old points, so those that have waited are dated no earlier than this.
OLDEST_MS = 60_000
#: How long the end of a run waits for a Prometheus that takes nothing.
TIME_LIMIT_S = 3.0


class Sender:
    def __init__(self) -> None:
        self._waiting: deque[Point] = deque(maxlen=BACKLOG)
        self._batch: list[Point] = []
        self._latest: dict[Labels, int] = {}
        self._batches_sent, self._has_complained = 0, False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sender", daemon=True)
        self._thread.start()

    def take(self, labels: Labels, value: float) -> None:
        self._waiting.append(Point(labels, value, time.time_ns() // 1_000_000))

    def close(self) -> bool:
        """Returns whether everything has been delivered."""
        self._closing.set()
        sent = -1
        while self._thread.is_alive() and sent != self._batches_sent:
            sent = self._batches_sent
            self._thread.join(TIME_LIMIT_S)
        return not (self._waiting or self._batch or self._has_complained)

    def _dated(self, point: Point) -> Point:
        """A series can have only one point a millisecond, and none out of order."""
        earliest = max(
            time.time_ns() // 1_000_000 - OLDEST_MS, self._latest.get(point.labels, 0) + 1
        )
        self._latest[point.labels] = max(point.milliseconds, earliest)
        return replace(point, milliseconds=self._latest[point.labels])

    def _deliver(self, url: str) -> None:
        while self._waiting or self._batch:
            while self._waiting and len(self._batch) < BATCH:
                self._batch.append(self._waiting.popleft())
            try:
                delivery.send(url, map(self._dated, self._batch))
            except delivery.RefusedError as error:
                if not self._has_complained:
                    print(f"offpath: Prometheus at {url} refuses samples: {error}", file=sys.stderr)
                self._has_complained = True
            self._batch = []
            self._batches_sent += 1

    def _run(self) -> None:
        pause, is_last = INTERVAL_S, False
        while not is_last:
            is_last, pause = self._closing.wait(pause), RETRY_S
            try:
                if url := discovery.prometheus():
                    self._deliver(url)
                    pause = INTERVAL_S
            except OSError:
                continue
