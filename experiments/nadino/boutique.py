"""Online Boutique on each data plane of §4.3: the set-up that Figure 16 and Table 2 share."""

from collections.abc import Iterator
from copy import deepcopy

from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.lab import Lab, servers, wrk
from offpath.results.samples import Sample
from offpath.targets import Service, Target

SERIES = {
    "engine": "Offpath engine",
    "spright": "SPRIGHT-style",
    "nightcore": "NightCore-style",
    "http": "HTTP services",
}
CHAINS = {"home": "Home Query", "cart": "View Cart", "product": "Product Query"}
PATHS = {"home": "/", "cart": "/cart", "product": "/product/KETTLE"}
SHOPPER = {"Cookie": "shop_session-id=experiment"}
CART = ["product_id=MUG&quantity=2", "product_id=LAMP&quantity=1"]

NEEDS = ["wrk", "nginx"]
NO_FUYAO = "FUYAO's one-sided RDMA needs a verbs fabric, which Offpath does not have."
MISSING = {
    "NADINO (DNE)": "needs a BlueField. Here the engine runs on host cores, as in NADINO (CNE).",
    "FUYAO-F, FUYAO-K": NO_FUYAO,
    "Junction": "not rebuilt.",
}
METHOD = """\
All four series run the same handlers as ten processes, for a shopper with two products in the \
cart. wrk runs one thread and keeps each client's connection open. Every chain is warmed up, and \
its page checked, before sampling. Within a repeat the series take turns at each point, in \
shuffled order. All nodes and wrk share this machine's cores.

Offpath engine: the gateway ends HTTP on a node of its own, and the soft fabric copies each \
payload once from pool to pool, in place of RDMA. SPRIGHT-style: nginx proxies HTTP to a gateway \
on the first worker; shared memory within a node, kernel TCP between nodes. It has nginx on kernel \
sockets where the paper has F-Stack, and our rings where SPRIGHT has SK_MSG. NightCore-style: all \
functions on one node, every call dispatched by the engine, and a gateway that reaches the engine \
over kernel TCP. It has our rings and asynchronous handlers where NightCore has pipes and a thread \
for each request. HTTP services: ten hyper servers with keep-alive, behind nginx; the paper has no \
such series."""


def _spright(target: Target, shop: apps.Manifest) -> Service:
    shop["network"]["fabric"] = "tcp"
    shop["gateway"]["node"] = shop["functions"]["frontend"]["node"]
    return servers.behind_nginx(target, "spright-ingress", target.deploy("spright", shop))


def _nightcore(target: Target, shop: apps.Manifest) -> Service:
    shop["network"] |= {"fabric": "tcp", "local_calls": "engine"}
    shop["nodes"] = ["worker"]
    for function in shop["functions"].values():
        function["node"] = "worker"
    return target.deploy("nightcore", shop)


def _http_services(target: Target, shop: apps.Manifest) -> Service:
    addresses = {name: target.reserve_address() for name in shop["functions"]}
    peers = [f"{name}={address}" for name, address in addresses.items()]
    pids = [
        target.start(f"http-{name}", ["offpath-boutique-http", name, *peers], address)
        for name, address in addresses.items()
    ]
    services = Service(f"http://{addresses['frontend']}", {"function": pids})
    return servers.behind_nginx(target, "http-ingress", services)


def deploy(target: Target) -> dict[str, Service]:
    """Every series at once, so that they can take turns. An idle one uses no CPU."""
    shop = apps.check(installation.example("boutique"))
    return {
        "engine": target.deploy("engine", shop),
        "spright": _spright(target, deepcopy(shop)),
        "nightcore": _nightcore(target, deepcopy(shop)),
        "http": _http_services(target, shop),
    }


def _warm_up(lab: Lab, series: str, service: Service) -> None:
    for form in CART:
        lab.target.fetch(f"{service.url}/cart", SHOPPER, form)
    for path in PATHS.values():
        page = lab.target.fetch(service.url + path, SHOPPER)
        if b"Cart (3)" not in page.body:
            raise OffpathError(f"{series} gave a wrong page for {path}, with status {page.status}")
        clients = max(lab.parameters["clients"])
        wrk.load(lab.target, service, path, clients, lab.parameters["warm_up"], SHOPPER)


def measure(lab: Lab) -> Iterator[Sample]:
    services = deploy(lab.target)
    for series, service in services.items():
        _warm_up(lab, series, service)
    for point in lab.sweep(chain=CHAINS, clients=lab.parameters["clients"], series=SERIES):
        service, path = services[point["series"]], PATHS[point["chain"]]
        seconds = lab.parameters["seconds"]
        yield point | wrk.load(lab.target, service, path, point["clients"], seconds, SHOPPER)
