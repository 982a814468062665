"""The images that Offpath makes."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from offpath import __version__
from offpath.base.errors import UsageError
from offpath.installation import Architecture
from offpath.provision.kubernetes import programs
from offpath.provision.kubernetes.oci import Image, Layer

#: As the manifests in `kubernetes/` name it. No node would pull this name from a stranger.
NAME = f"localhost/offpath:{__version__}"
PROGRAMS = ["offpathd", "offpath-k8s", "offpath-netns", "busybox", "ip", "nft"]
AUTHORITIES = Path("/etc/ssl/certs/ca-certificates.crt")


@cache
def _base(architecture: Architecture) -> Layer:
    if not AUTHORITIES.is_file():
        raise UsageError(f"the image needs {AUTHORITIES}; install ca-certificates")
    files = programs.with_libraries(PROGRAMS, architecture) | programs.rdma(architecture)
    return Layer(files | {str(AUTHORITIES): AUTHORITIES.resolve()})


def offpath(
    architectures: Sequence[Architecture], name: str = NAME, more: Sequence[str] = ()
) -> Image:
    """Every daemon, and `more` programs in a layer of their own."""
    if not re.fullmatch(r"[\w.:-]+(/[a-z0-9][a-z0-9._-]*)+:\w[\w.-]*", name, re.ASCII):
        raise UsageError(f"{name!r} is not REGISTRY/REPOSITORY:TAG, as {NAME} is")
    added = {it: [Layer(programs.with_libraries(more, it))] if more else [] for it in architectures}
    return Image(name, {it: [_base(it), *layers] for it, layers in added.items()})


def idle(name: str, architectures: Sequence[Architecture] = ("amd64",)) -> Image:
    """BusyBox, which sleeps unless it is told otherwise."""
    layers = {str(it): [Layer(programs.with_libraries(["busybox"], it))] for it in architectures}
    return Image(name, layers, ["busybox", "sleep", str(2**31 - 1)])
