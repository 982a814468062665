"""The `vm` target: QEMU guests with Soft-RoCE. `docs/vm.md` draws the cluster."""

from offpath.targets.vm.target import Vm

__all__ = ["Vm"]
