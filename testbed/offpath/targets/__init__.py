"""Where experiments run. They reach processes and files only through a `Target`."""

from offpath.errors import UsageError
from offpath.targets.local import Local
from offpath.targets.target import Place, Reply, Service, Target

__all__ = ["Local", "Place", "Reply", "Service", "Target", "find"]


def find(name: str) -> type[Target]:
    if name.lower() in {"auto", Local.name}:
        return Local
    raise UsageError(f"there is no target {name!r}; use auto or local")
