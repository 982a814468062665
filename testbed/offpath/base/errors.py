"""Errors that are shown to the user as one message, without a traceback."""


class OffpathError(Exception):
    """Something failed while running."""

    exit_code = 1


class UsageError(OffpathError):
    """The command or its input is wrong, and nothing was started."""

    exit_code = 2
