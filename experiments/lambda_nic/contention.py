"""Distinct web servers that take turns: the set-up that Figure 8 and Table 2 share."""

from collections.abc import Iterator
from typing import Any

from offpath.lab import Lab, lambdas
from offpath.lab.lambdas import Report

from . import backends
from .backends import PARALLEL

SERIES = {
    "lambda": backends.SERIES["lambda"],
    "python-all": "Bare metal, all cores",
    "python": "Bare metal, one core",
    "native": backends.SERIES["native"],
}
BARE_METAL = {"python-all": "All cores", "python": "One core"}
NEEDS = [it for it in backends.NEEDS if it not in {"haproxy", "runc"}]
LAMBDAS = ("lambdas", "Distinct lambdas")
ALONE, TOGETHER = 1, 3

METHOD = f"""\
Requests go in turn to three web servers with different pages, or all to one, with {PARALLEL} in \
flight. The paper's bare metal has 56 hardware threads or one. Here it has all of the host's, \
or one. Its three web servers are one Python function, as \
are those of the native service, which the paper does not have.

{backends.METHOD}"""


def reports(lab: Lab) -> Iterator[tuple[dict[str, Any], Report]]:
    work = {f"web{it}": lambdas.web_calls(it) for it in (ALONE, TOGETHER)}
    with backends.Rig(lab, work, webs=TOGETHER) as rig:
        rig.start(SERIES)
        for point in rig.sweep(series=SERIES):
            with rig.turn(point["series"]) as server:
                # One deployment takes both loads, each first as often, so that drift cancels.
                for round_ in range(lab.parameters["rounds"]):
                    for count in (ALONE, TOGETHER)[:: (-1) ** (round_ + point["repeat"])]:
                        at = point | {"lambdas": count, "round": round_}
                        yield at, rig.load(server, f"web{count}", PARALLEL)
