"""Feeds Prometheus the hops of the apps on this machine that trace a share of their requests."""

import json
import time
from contextlib import suppress
from pathlib import Path

from offpath import apps
from offpath.base import discovery, traces
from offpath.base.errors import OffpathError
from offpath.base.hop_metrics import INTERVAL_S, HopTotals
from offpath.base.inbox import Inbox


def feed(inbox: Inbox) -> None:
    """For as long as this process lives."""
    totals: dict[Path, HopTotals] = {}
    while True:
        known, totals = totals, {}
        for file in discovery.targets().glob("*.json"):
            # An app may stop at any time.
            with suppress(OffpathError, OSError):
                labels = json.loads(file.read_bytes())[0]["labels"]
                if state := labels.get("__traces"):
                    totals[file] = own = known.get(file) or HopTotals(labels["app"])
                    own.update(traces.assemble(apps.by_machine("traces", state=Path(state))))
                    inbox.put("".join(own.lines(time.time_ns() // 1_000_000)).encode())
        time.sleep(INTERVAL_S if totals else 1)
