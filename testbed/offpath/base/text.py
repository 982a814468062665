"""Text as people save it."""


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, with or without a byte-order mark."""
    return data.decode("utf-8-sig", errors)
