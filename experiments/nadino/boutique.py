"""Online Boutique on each data plane of §4.3: the set-up that Figure 16 and Table 2 share."""

from collections.abc import Iterator, Mapping
from functools import partial

from offpath import apps, installation
from offpath.base.errors import OffpathError
from offpath.lab import Lab, afresh, fstack, fstack_port, servers, wrk
from offpath.results.samples import Sample, Samples
from offpath.targets import Place, Service, Target

from . import bluefield, ingress, sk_msg
from .sk_msg import SK_MSG

ON_DPU = "engine-dpu"
#: Behind one ingress, our gateway on a node of its own, so that only the data plane differs.
PLANES = {
    "engine": "Offpath engine",
    "spright": "SPRIGHT-style",
    "fuyao": "FUYAO-style",
    "nightcore": "NightCore-style",
    SK_MSG: "Offpath engine on SK_MSG",
    ON_DPU: "Offpath engine on the DPU",
}
#: Behind other ingresses.
PROXIED = {
    "engine-k": "Offpath engine, nginx",
    "spright-k": "SPRIGHT-style, nginx",
    "fuyao-k": "FUYAO-style, nginx",
    "http": "HTTP services, nginx",
    "gateway-f": "Offpath engine, gateway on F-Stack",
    "engine-f": "Offpath engine, F-Stack nginx",
    "spright-f": "SPRIGHT-style, F-Stack nginx",
    "fuyao-f": "FUYAO-style, F-Stack nginx",
}
SERIES = PLANES | PROXIED
#: What the data planes that span both workers change in the manifest's `[network]`.
NETWORKS: Mapping[str, Mapping[str, str]] = {
    "engine": {},
    "spright": {"fabric": "tcp"},
    "fuyao": {"transfer": "write-copy"},
}
CHAINS = {"home": "Home Query", "cart": "View Cart", "product": "Product Query"}
CLIENTS = ("clients", "Clients")
AXES = dict([CLIENTS, ("chain", "Chain")])
PATHS = {"home": "/", "cart": "/cart", "product": "/product/KETTLE"}
SHOPPER = {"Cookie": "shop_session-id=experiment"}
CART = ["product_id=MUG&quantity=2", "product_id=LAMP&quantity=1"]
FULL_CART = b"Cart (3)"
WARM_CLIENTS = 60
#: Emulated machines serve some tens of pages a second, and get no verdict however often they do.
EMULATED = {"seconds": 2, "repeats": 2}

#: On TCP, FUYAO-style cannot run, and the engine would be the same as SPRIGHT-style.
NO_RDMA = "The comparison would need RDMA, and this fabric is TCP."

NEEDS = ["wrk", "nginx"]
MISSING = {"Junction": "not rebuilt."}
METHOD = """\
All series run the same handlers as ten processes, for a shopper with two products in the \
cart. wrk runs one thread and keeps each client's connection open. Each repeat deploys every \
series anew, checks its pages and warms it up. The series then take turns at each point, in \
shuffled order. All nodes and wrk share this machine's cores.

The paper changes the ingress and the data plane at once. Here they are two steps. First, every \
data plane is behind our gateway, which ends HTTP on a node of its own. The Offpath engine has \
the soft fabric between nodes, whose one copy from pool to pool stands in for RDMA. SPRIGHT-style \
has kernel TCP there. FUYAO-style has a one-sided write into a staging area, and a second copy by \
the receiver; its engines sleep when idle, like ours, where FUYAO's poll. NightCore-style has all \
functions on one node, every call dispatched by the engine, and kernel TCP from the gateway; it \
has asynchronous handlers where NightCore has a thread for each request. All have our rings \
between engine and functions, but for the one series on SK_MSG, which is what the paper's CNE and \
SPRIGHT have.

Second, the ingress changes. nginx proxies HTTP to a gateway on the first worker, as in the \
paper's K-Ingress. HTTP services are ten hyper servers with keep-alive; the paper has no such \
series. Where F-Stack is installed, its nginx and our gateway also run on it. They drive a tap \
device, which is slower than the kernel's sockets, so they are compared only with one another. \
Each polls a whole core, and is paused while another series has its turn.

On an inventory, wrk runs on the client node, the ingress on the ingress node, and the functions \
on the workers. Its fabric takes the soft one's place. Only the series on the DPU has its engines \
there; all others have theirs on the hosts."""


def _with(shop: apps.Manifest, network: Mapping[str, str]) -> apps.Manifest:
    return {**shop, "network": {**shop["network"], **network}}


def _nightcore(shop: apps.Manifest) -> apps.Manifest:
    functions = {name: {**it, "node": "worker"} for name, it in shop["functions"].items()}
    on_one_node = {**shop, "nodes": ["worker"], "functions": functions}
    return _with(on_one_node, {"fabric": "tcp", "local_calls": "engine"})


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


def _across_workers(lab: Lab, shop: apps.Manifest) -> dict[str, apps.Manifest]:
    planes = {name: _with(shop, network) for name, network in NETWORKS.items()}
    if lab.target.fabric == "tcp":
        for name in ("spright", "fuyao"):
            lab.missing[SERIES[name]] = NO_RDMA
            del planes[name]
    return planes


def deploy_planes(lab: Lab, shop: apps.Manifest) -> dict[str, Service]:
    """Only those behind our gateway, each with a full cart."""
    planes = _across_workers(lab, shop) | {"nightcore": _nightcore(shop)}
    services = {name: lab.target.deploy_on_hosts(name, it) for name, it in planes.items()}
    if lab.target.has_dpu:
        services[ON_DPU] = lab.target.deploy(ON_DPU, shop)
    for series, service in services.items():
        _warm_up(lab, series, service)
    return services


def deploy(lab: Lab, rig: fstack.Rig) -> dict[str, Service]:
    """Every series at once, so that they can take turns. An idle one uses no CPU."""
    target, shop = lab.target, apps.check(installation.example("boutique"))
    planes = _across_workers(lab, shop)
    origins = {
        name: ingress.ends_http_on_worker(rig, f"{name}-origin", it) for name, it in planes.items()
    }
    planes["nightcore"] = _nightcore(shop)
    if SK_MSG in sk_msg.runnable(lab, SERIES):
        planes[SK_MSG] = _with(shop, {"channel": SK_MSG})

    services = {name: target.deploy_on_hosts(name, it) for name, it in planes.items()}
    if target.has_dpu:
        services[ON_DPU] = target.deploy(ON_DPU, shop)
    else:
        reason = "needs a BlueField. Here the engine runs on host cores, as in NADINO (CNE)."
        lab.missing["NADINO (DNE)"] = reason
    for name, origin in origins.items():
        services[f"{name}-k"] = servers.behind_nginx(target, f"{name}-ingress", origin)
    services["http"] = _http_services(target, shop)
    if rig.obstacle:
        lab.missing["The series on F-Stack"] = f"{rig.obstacle}."
    else:
        services["gateway-f"] = rig.gateway("gateway-f", shop)
        for name, origin in origins.items():
            services[f"{name}-f"] = rig.behind_nginx(f"{name}-f-ingress", origin)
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
    # The first use of each page of a pool is a fault, and all chains share the pools.
    clients, seconds = max(lab.parameters.get("clients", [WARM_CLIENTS])), lab.parameters["warm_up"]
    wrk.load(lab.target, service, PATHS["product"], clients, seconds, SHOPPER)


@afresh
def measure(lab: Lab) -> Iterator[Sample]:
    with fstack_port.rig(lab.target) as rig:
        services = deploy(lab, rig)
        rig.warm_up(services, partial(_warm_up, lab))
        for point in lab.sweep(chain=CHAINS, clients=lab.parameters["clients"], series=services):
            service, path = rig.turn(services[point["series"]]), PATHS[point["chain"]]
            seconds = lab.parameters["seconds"]
            sample = wrk.load(lab.target, service, path, point["clients"], seconds, SHOPPER)
            yield point | sample | {"fidelity": bluefield.fidelity(lab.target)}


def only(samples: Samples, *series: str) -> Samples:
    return Samples(sample for sample in samples if sample["series"] in series)


def with_ingress(samples: Samples, baseline: str, column: str) -> str:
    """For a note: a baseline behind a proxy against our whole path, as the paper compares them."""
    pairs = {"nginx": ("engine", f"{baseline}-k"), "F-Stack nginx": ("gateway-f", f"{baseline}-f")}
    note = ""
    for proxy, (ours, theirs) in pairs.items():
        if samples.where(series=theirs):
            top, bottom = (ours, theirs) if column == "rps" else (theirs, ours)
            found = samples.ratio(column, top, bottom).describe("×")
            note += f" With {proxy} in front of the baseline alone it is {found}."
    return note
