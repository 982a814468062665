"""The verbs cache and its profiler, and the client of the KRCore-style baseline."""
