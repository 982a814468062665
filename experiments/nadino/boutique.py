"""Online Boutique on each data plane of §4.3: the set-up that Figure 16 and Table 2 share."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace

from offpath import apps, installation
from offpath.errors import OffpathError
from offpath.lab import Lab, fstack, servers, wrk
from offpath.results import claims
from offpath.results.claims import Claim
from offpath.results.estimates import Estimate
from offpath.results.samples import Sample, Samples
from offpath.targets import Place, Service, Target

from . import sk_msg
from .sk_msg import SK_MSG

ON_DPU = "engine-dpu"
SERIES = {
    "engine": "Offpath engine",
    ON_DPU: "Offpath engine on the DPU",
    "spright": "SPRIGHT-style",
    "nightcore": "NightCore-style",
    "http": "HTTP services",
    "fuyao-k": "FUYAO-style, nginx",
    "fuyao": "FUYAO-style, no proxy",
    SK_MSG: "Offpath engine on SK_MSG",
    "engine-f": "Offpath engine, F-Stack",
    "spright-f": "SPRIGHT-style, F-Stack",
    "fuyao-f": "FUYAO-style, F-Stack",
}
CHAINS = {"home": "Home Query", "cart": "View Cart", "product": "Product Query"}
AXES = {"clients": "Clients", "chain": "Chain"}
PATHS = {"home": "/", "cart": "/cart", "product": "/product/KETTLE"}
SHOPPER = {"Cookie": "shop_session-id=experiment"}
CART = ["product_id=MUG&quantity=2", "product_id=LAMP&quantity=1"]
FULL_CART = b"Cart (3)"

NO_WRITES = "its one-sided writes need RDMA, and this fabric is TCP"

NEEDS = ["wrk", "nginx"]
MISSING = {"Junction": "not rebuilt."}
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
Behind nginx it stands for FUYAO-K, and with no proxy it bounds any ingress from above. Its \
engines sleep when idle, like ours, where FUYAO's receivers poll.

SPRIGHT-style: nginx proxies HTTP to a gateway \
on the first worker; shared memory within a node, kernel TCP between nodes. It has nginx on kernel \
sockets, and our rings where SPRIGHT has SK_MSG. NightCore-style: all \
functions on one node, every call dispatched by the engine, and a gateway that reaches the engine \
over kernel TCP. It has our rings and asynchronous handlers where NightCore has pipes and a thread \
for each request. HTTP services: ten hyper servers with keep-alive, behind nginx; the paper has no \
such series.

F-Stack, where it is installed: our gateway on F-Stack, and F-Stack's nginx in front of the \
SPRIGHT-style and FUYAO-style shops, as in the paper. They drive a tap device, which is slower \
than the kernel's sockets, so they are compared only with one another. Each polls a whole core, \
and is paused while another series has its turn.

On an inventory, wrk runs on the client node, nginx and the engine's gateway on the ingress node, \
and the functions on the workers. Its fabric takes the soft one's place. Only the series on the \
DPU has its engines there; all others have theirs on the hosts."""


def _spright(rig: fstack.Rig, shop: apps.Manifest) -> Service:
    shop["network"]["fabric"] = "tcp"
    shop["gateway"]["node"] = shop["functions"]["frontend"]["node"]
    return rig.deploy_behind("spright", shop)


def _fuyao(rig: fstack.Rig, shop: apps.Manifest) -> Service:
    shop["network"]["transfer"] = "write-copy"
    shop["gateway"]["node"] = shop["functions"]["frontend"]["node"]
    return rig.deploy_behind("fuyao", shop)


def _on_sk_msg(target: Target, shop: apps.Manifest) -> Service:
    shop["network"]["channel"] = SK_MSG
    return target.deploy_on_hosts(SK_MSG, shop)


def _nightcore(target: Target, shop: apps.Manifest) -> Service:
    shop["network"] |= {"fabric": "tcp", "local_calls": "engine"}
    shop["nodes"] = ["worker"]
    for function in shop["functions"].values():
        function["node"] = "worker"
    return target.deploy_on_hosts("nightcore", shop)


def _http_services(target: Target, shop: apps.Manifest) -> Service:
    places = {
        name: Place(shop["nodes"].index(it["node"])) for name, it in shop["functions"].items()
    }
    addresses = {name: target.reserve_address(place) for name, place in places.items()}
    peers = [f"{name}={address}" for name, address in addresses.items()]
    pids = [
        target.start(f"http-{name}", ["offpath-boutique-http", name, *peers], address, places[name])
        for name, address in addresses.items()
    ]
    services = Service(f"http://{addresses['frontend']}", {"function": pids})
    return servers.behind_nginx(target, "http-ingress", services)


def deploy(lab: Lab, rig: fstack.Rig) -> dict[str, Service]:
    """Every series at once, so that they can take turns. An idle one uses no CPU."""
    target, shop = lab.target, apps.check(installation.example("boutique"))
    spright = _spright(rig, deepcopy(shop))
    services = {
        "engine": target.deploy_on_hosts("engine", shop),
        "spright": servers.behind_nginx(target, "spright-ingress", spright),
        "nightcore": _nightcore(target, deepcopy(shop)),
        "http": _http_services(target, shop),
    }
    if target.has_dpu:
        services[ON_DPU] = target.deploy(ON_DPU, shop)
    else:
        reason = "needs a BlueField. Here the engine runs on host cores, as in NADINO (CNE)."
        lab.missing["NADINO (DNE)"] = reason
    if target.fabric == "tcp":
        lab.missing["FUYAO-style"] = f"{NO_WRITES}."
    else:
        fuyao = _fuyao(rig, deepcopy(shop))
        services["fuyao-k"] = servers.behind_nginx(target, "fuyao-ingress", fuyao)
        if target.clients_reach_workers:
            services["fuyao"] = fuyao
        else:
            lab.missing[SERIES["fuyao"]] = "the client node is not on the workers' network."
    if SK_MSG in sk_msg.runnable(lab, SERIES):
        services[SK_MSG] = _on_sk_msg(target, deepcopy(shop))
    if rig.obstacle:
        lab.missing["FUYAO-F, and the other series on F-Stack"] = f"{rig.obstacle}."
    else:
        services["engine-f"] = rig.gateway("engine-f", shop)
        services["spright-f"] = rig.behind_nginx("spright-f-ingress", spright)
        services["fuyao-f"] = rig.behind_nginx("fuyao-f-ingress", fuyao)
    return services


def _warm_up(lab: Lab, series: str, service: Service) -> None:
    # Some series are different ways into one shop.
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
    with fstack.Rig(lab.target) as rig:
        services = deploy(lab, rig)
        for series, service in services.items():
            _warm_up(lab, series, rig.turn(service))
        for point in lab.sweep(chain=CHAINS, clients=lab.parameters["clients"], series=services):
            service, path = rig.turn(services[point["series"]]), PATHS[point["chain"]]
            seconds = lab.parameters["seconds"]
            sample = wrk.load(lab.target, service, path, point["clients"], seconds, SHOPPER)
            yield point | sample | ({"fidelity": lab.target.fidelity} if ON_DPU in services else {})


#: Of our series and of a baseline, in that order, the ratio that a claim is about.
Ratio = Callable[[str, str], Estimate]


def spright_f(samples: Samples, ratio: Ratio) -> str:
    """For the note of a claim about SPRIGHT, which the paper runs behind F-Stack."""
    if not samples.where(series="spright-f"):
        return ""
    return f" With both on F-Stack it is {ratio('engine-f', 'spright-f').describe('×')}."


def no_fuyao(text: str, paper: str) -> Claim:
    return claims.not_measured(text, paper, f"FUYAO-style is missing: {NO_WRITES}.")


def on_dpu(text: str, paper: tuple[float, float], samples: Samples, ratio: Ratio) -> Claim:
    """The engine on the DPU against that on the host."""
    if not samples.where(series=ON_DPU):
        return claims.needs_hardware(text, "{:.3g}–{:.3g}×".format(*paper), "a BlueField")
    claim = claims.ratio(text, paper, ratio(ON_DPU, "engine"), "The host's engine is on rings.")
    return claims.only_on_hardware(samples, "a BlueField", claim)


def fuyao_f(text: str, paper: tuple[float, float], samples: Samples, ratio: Ratio) -> Claim:
    """Without F-Stack, from the ratios against FUYAO-style with no proxy and behind nginx."""
    if samples.where(series="fuyao-f"):
        return claims.ratio(text, paper, ratio("engine-f", "fuyao-f"), "Both on F-Stack.")
    if not samples.where(series="fuyao"):
        reason = "It needs F-Stack, or else the two FUYAO-style series that bound it."
        return claims.not_measured(text, "{:.3g}–{:.3g}×".format(*paper), reason)
    bare, proxied = ratio("engine", "fuyao"), ratio("engine", "fuyao-k")
    span = Estimate(bare.value, min(bare.low, proxied.low), max(bare.high, proxied.high))
    note = (
        "Not measured itself. An F-Stack proxy would cost more than none and less than kernel "
        "nginx, so the verdict is on the whole span between those two."
    )
    measured = f"between {bare.describe('×')} and {proxied.describe('×')}"
    return replace(claims.ratio(text, paper, span, note), measured=measured)
