"""Where experiments run. They reach processes and files only through a `Target`."""

from offpath.errors import UsageError
from offpath.targets.local import Local
from offpath.targets.target import Place, Reply, Service, Target
from offpath.targets.vm import Vm

__all__ = ["Local", "Place", "Reply", "Service", "Target", "Vm", "find"]


def find(name: str) -> type[Target]:
    if name.lower() in {"auto", Local.name}:
        return Local
    if name.lower() == Vm.name:
        return Vm
    raise UsageError(f"there is no target {name!r}; use auto, local or vm")
