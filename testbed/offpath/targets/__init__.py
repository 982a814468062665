"""Where experiments run. They reach processes and files only through a `Target`."""

from pathlib import Path

from offpath.base import prerequisites
from offpath.base.errors import UsageError
from offpath.targets.inventory import Remote
from offpath.targets.local import Local
from offpath.targets.target import Place, Reply, Service, Target, Unsupported
from offpath.targets.vm import Vm

__all__ = ["Local", "Place", "Remote", "Reply", "Service", "Target", "Unsupported", "Vm", "find"]


def find(name: str) -> type[Target]:
    if name.lower() in {"auto", Local.name}:
        return Local
    if name.lower() == Vm.name:
        return Vm
    if Path(name).is_file() or "/" in name or name.lower().endswith(".toml"):
        prerequisites.provide("core")
        return Remote.of(Path(name))
    raise UsageError(f"there is no target {name!r}; use auto, local, vm or an inventory's file")
