"""Feeds a running dashboard. Nothing here can fail a run, or slow one by more than a moment."""

from offpath.runner.live.stream import Stream, replay

__all__ = ["Stream", "replay"]
