"""Kernels that do the work which the paper's authors give theirs."""

from pathlib import Path


def path(name: str) -> str:
    return str(Path(__file__).with_name(f"{name}.c"))
