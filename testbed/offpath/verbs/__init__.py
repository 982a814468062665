"""A client of the KRCore-style baseline, for handlers."""
