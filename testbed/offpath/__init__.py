"""Offpath's testbed and command line. `offpath.function` is the library for Python functions."""

__version__ = "0.1.0"
