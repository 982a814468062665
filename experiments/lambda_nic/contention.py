"""Distinct web servers that take turns: the set-up that Figure 8 and Table 2 share."""

from collections.abc import Iterator
from typing import Any

from offpath.lab import Lab, lambdas
from offpath.lab.lambdas import Report

from . import backends
from .backends import PARALLEL

SERIES = {
    "lambda": backends.SERIES["lambda"],
    "python": "Bare metal, all cores",
    "python-1": "Bare metal, one core",
    "native": backends.SERIES["native"],
}
NEEDS = [*lambdas.NEEDS, "memcached", "taskset"]
LAMBDAS = ("lambdas", "Distinct lambdas")
ALONE, TOGETHER = 1, 3
#: What the paper's bare metal loses at least, and its lambdas do not.
SLOWDOWN = 1.09

METHOD = f"""\
Requests go in turn to three web servers with different pages, or all to one, with {PARALLEL} in \
flight. The paper's bare metal has 56 hardware threads or one. Here it has all of this machine's, \
or one. Its three web servers are one Python function, as are those of the native service, which \
the paper does not have.

{backends.METHOD}"""


def reports(lab: Lab) -> Iterator[tuple[dict[str, Any], Report]]:
    work = {f"web{it}": lambdas.web_calls(it) for it in (ALONE, TOGETHER)}
    with backends.Rig(lab, work, webs=TOGETHER) as rig:
        rig.start(SERIES)
        for point in lab.sweep(series=SERIES, lambdas=[ALONE, TOGETHER]):
            yield point, rig.sample(point["series"], f"web{point['lambdas']}", PARALLEL)
