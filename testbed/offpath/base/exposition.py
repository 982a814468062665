"""Prometheus's text format."""

from collections.abc import Mapping

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\0": "?"})


def line(metric: str, labels: Mapping[str, str], value: float, milliseconds: int) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    return f"{metric}{{{pairs}}} {float(value)} {milliseconds}\n"
