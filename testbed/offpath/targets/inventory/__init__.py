"""The inventory target: real machines, over SSH."""

from offpath.targets.inventory.target import Remote

__all__ = ["Remote"]
