"""Online Boutique on each data plane of §4.3: the set-up that Figure 16 and Table 2 share."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace

from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.lab import Lab, servers, wrk
from offpath.results import claims
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample
from offpath.targets import Service, Target

from . import sk_msg
from .sk_msg import SK_MSG

SERIES = {
    "engine": "Offpath engine",
    "spright": "SPRIGHT-style",
    "nightcore": "NightCore-style",
    "http": "HTTP services",
    "fuyao-k": "FUYAO-style, nginx",
    "fuyao": "FUYAO-style, no proxy",
    SK_MSG: "Offpath engine on SK_MSG",
}
CHAINS = {"home": "Home Query", "cart": "View Cart", "product": "Product Query"}
AXES = {"clients": "Clients", "chain": "Chain"}
PATHS = {"home": "/", "cart": "/cart", "product": "/product/KETTLE"}
SHOPPER = {"Cookie": "shop_session-id=experiment"}
CART = ["product_id=MUG&quantity=2", "product_id=LAMP&quantity=1"]
FULL_CART = b"Cart (3)"

NEEDS = ["wrk", "nginx"]
MISSING = {
    "NADINO (DNE)": "needs a BlueField. Here the engine runs on host cores, as in NADINO (CNE).",
    "FUYAO-F": "needs an F-Stack ingress. The two FUYAO-style series bound it.",
    "Junction": "not rebuilt.",
}
METHOD = """\
All series run the same handlers as ten processes, for a shopper with two products in the \
cart. wrk runs one thread and keeps each client's connection open. Every chain is warmed up, and \
its page checked, before sampling. Within a repeat the series take turns at each point, in \
shuffled order. All nodes and wrk share this machine's cores.

Offpath engine: the gateway ends HTTP on a node of its own, and the soft fabric copies each \
payload once from pool to pool, in place of RDMA. On SK_MSG: the same, with SK_MSG in place of \
rings between each engine and its functions, as in the paper's CNE. Ratios are taken against the \
engine on rings, since the other series have rings too.

FUYAO-style: a gateway on the first worker; shared memory within a node; between nodes a one-sided \
write on the soft fabric into a staging area, and a second copy by the receiver into its pool. \
Behind nginx it stands for FUYAO-K, and with no proxy it bounds FUYAO-F from above. Its engines \
sleep when idle, like ours, where FUYAO's receivers poll.

SPRIGHT-style: nginx proxies HTTP to a gateway \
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


def _fuyao(target: Target, shop: apps.Manifest) -> Service:
    shop["network"]["transfer"] = "write-copy"
    shop["gateway"]["node"] = shop["functions"]["frontend"]["node"]
    return target.deploy("fuyao", shop)


def _on_sk_msg(target: Target, shop: apps.Manifest) -> Service:
    shop["network"]["channel"] = SK_MSG
    return target.deploy(SK_MSG, shop)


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


def deploy(lab: Lab) -> dict[str, Service]:
    """Every series at once, so that they can take turns. An idle one uses no CPU."""
    target, shop = lab.target, apps.check(installation.example("boutique"))
    fuyao = _fuyao(target, deepcopy(shop))
    services = {
        "engine": target.deploy("engine", shop),
        "spright": _spright(target, deepcopy(shop)),
        "nightcore": _nightcore(target, deepcopy(shop)),
        "fuyao-k": servers.behind_nginx(target, "fuyao-ingress", fuyao),
        "fuyao": fuyao,
        "http": _http_services(target, shop),
    }
    if SK_MSG in sk_msg.runnable(lab, SERIES):
        services[SK_MSG] = _on_sk_msg(target, shop)
    return services


def _warm_up(lab: Lab, series: str, service: Service) -> None:
    # The two FUYAO-style series are two ways into one shop.
    if FULL_CART not in lab.target.fetch(f"{service.url}/cart", SHOPPER).body:
        for form in CART:
            lab.target.fetch(f"{service.url}/cart", SHOPPER, form)
    for path in PATHS.values():
        page = lab.target.fetch(service.url + path, SHOPPER)
        if FULL_CART not in page.body:
            raise OffpathError(f"{series} gave a wrong page for {path}, with status {page.status}")
        clients = max(lab.parameters["clients"])
        wrk.load(lab.target, service, path, clients, lab.parameters["warm_up"], SHOPPER)


def measure(lab: Lab) -> Iterator[Sample]:
    services = deploy(lab)
    for series, service in services.items():
        _warm_up(lab, series, service)
    for point in lab.sweep(chain=CHAINS, clients=lab.parameters["clients"], series=services):
        service, path = services[point["series"]], PATHS[point["chain"]]
        seconds = lab.parameters["seconds"]
        yield point | wrk.load(lab.target, service, path, point["clients"], seconds, SHOPPER)


def fuyao_f(text: str, paper: tuple[float, float], bare: Estimate, proxied: Estimate) -> Claim:
    """A ratio against FUYAO-F, from those against FUYAO-style with no proxy and behind nginx."""
    span = Estimate(bare.value, min(bare.low, proxied.low), max(bare.high, proxied.high))
    note = (
        "Not measured itself. An F-Stack proxy would cost more than none and less than kernel "
        "nginx, so the verdict is on the whole span between those two."
    )
    measured = f"between {bare.describe('×')} and {proxied.describe('×')}"
    return replace(claims.ratio(text, paper, span, note), measured=measured)
