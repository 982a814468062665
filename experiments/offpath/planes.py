"""Boutique's Home page at an offered rate on each data plane, which three experiments share."""

from collections.abc import Iterator
from typing import Any

from offpath import apps, installation
from offpath.lab import Lab, open_loop
from offpath.targets import Service

from ..nadino import boutique

NEEDS = ["wrk", "offpath-load"]
METHOD = """\
Online Boutique's Home page, on the data planes of nadino/fig16, each behind our gateway. \
Requests arrive at random, at the offered rate, whatever has become of the earlier ones. Latency \
counts from when a request was due. Each repeat deploys every data plane anew, and they take turns \
at each rate."""


def turns(lab: Lab, trace: float = 0) -> Iterator[tuple[dict[str, Any], Service]]:
    """`trace` is the share of requests that are traced."""
    shop = apps.changed(apps.check(installation.example("boutique")), {"gateway.trace": trace})
    services = boutique.deploy_planes(lab, shop)
    for point in lab.sweep(rate=lab.parameters["rates"], series=services):
        yield point, services[point["series"]]


def offer(lab: Lab, service: Service, point: dict[str, Any]) -> open_loop.Report:
    return open_loop.load(
        lab.target,
        service,
        boutique.PATHS["home"],
        point["rate"],
        lab.parameters["seconds"],
        arrivals="poisson",
        seed=point["repeat"] + 1,
        headers=boutique.SHOPPER,
    )


def named(point: dict[str, Any]) -> dict[str, Any]:
    return point | {"series": boutique.PLANES[point["series"]]}
