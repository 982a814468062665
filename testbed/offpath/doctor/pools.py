"""Round trips through each worker's pool and engine, in every way that the cards offer."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress

from offpath.apps import Manifest
from offpath.base.errors import OffpathError
from offpath.base.inventory import Machine
from offpath.doctor.findings import Finding, trouble
from offpath.doctor.machines import Facts
from offpath.targets import Place, Remote, Service
from offpath.targets.target import own_pid

#: Shorter than a completion, and longer than any packet.
SIZES = [2, 30_000]
#: For an engine on a BlueField: what both sides need for each, and its settings.
WAYS = {
    "alias key": ("alias_keys", {"pool_import": "alias", "channel": "tcp"}),
    "DOCA key": ("doca", {"pool_import": "doca", "channel": "tcp"}),
    "comch-event": ("doca", {"channel": "comch-event"}),
    "comch-poll": ("doca", {"channel": "comch-poll"}),
    "DMA": ("doca", {"mode": "on-path", "channel": "tcp"}),
}
CURE = "the machines' output above has the cause; attach this file to a report if it is unclear"


def _app(target: Remote, network: Mapping[str, str]) -> Manifest:
    workers = [it.name for it in target.inventory.with_role("worker")]
    gateway = {} if target.inventory.with_role("ingress") else {"node": workers[0]}
    return {
        "nodes": workers,
        "network": dict(network),
        "gateway": gateway,
        "tenants": {"default": {"buffers": 256, "buffer_size": 32 << 10}},
        "functions": {it: {"command": ["offpath-echo"], "node": it} for it in workers},
        "routes": [{"path": f"/{it}", "function": it, "deadline": "30s"} for it in workers],
    }


def _echo(target: Remote, service: Service) -> None:
    for worker in target.inventory.with_role("worker"):
        for body in (secrets.token_hex(size // 2) for size in SIZES):
            reply = target.fetch(f"{service.url}/{worker.name}", form=body)
            if (reply.status, reply.body) != (200, body.encode()):
                how = "changed" if reply.status == 200 else f"as a {reply.status}"
                raise OffpathError(f"{len(body)} bytes came back {how} from {worker.name}")


def _outlive_a_client(target: Remote, service: Service) -> None:
    """Kills the first function. Its successor must answer, through the same engines."""
    workers = range(len(target.inventory.with_role("worker")))
    victim = service.pids["function"][0]
    [place] = [Place(it) for it in workers if target.runs_at(victim, Place(it))]
    target.run(["sh", "-c", f"kill -9 {own_pid(victim)}; sleep 2"], place=place)
    target.cpu_seconds(service.pids["engine"])
    _echo(target, service)


def _try(
    target: Remote,
    check: str,
    deploy: Callable[[str, Manifest], Service],
    network: Mapping[str, str],
) -> Finding:
    names = ", ".join(it.name for it in target.inventory.with_role("worker"))

    def stop(name: str) -> None:
        with suppress(KeyError, OffpathError):
            target.stop(name)

    try:
        with ExitStack() as cleanup:
            # Some figures have several engines, and so several Comch servers, on one card.
            for name in ["trial", "beside"] if check == "comch-event" else ["trial"]:
                cleanup.callback(stop, name)
                _echo(target, service := deploy(name, _app(target, network)))
            if check == "comch-event":
                _outlive_a_client(target, service)
    except OffpathError as error:
        return trouble(names, check, error, CURE)
    return Finding(names, check, "ok", "payloads came back intact")


def examine(target: Remote, facts: Mapping[Machine, Facts]) -> Iterator[Finding]:
    workers = target.inventory.with_role("worker")
    if all("fabric" in it.ports for it in workers):
        yield _try(target, "engines on the hosts", target.deploy_on_hosts, {})
    if not target.has_dpu:
        return
    yield _try(target, "engines on the DPUs", target.deploy, {})
    sides = [it for it in facts if it.host or it in workers]
    for check, (needed, network) in WAYS.items() if target.fabric == "doca" else []:
        if lacking := [it.name for it in sides if facts[it]["probe"][needed]]:
            yield Finding(", ".join(lacking), check, "absent", "not offered there")
        else:
            yield _try(target, check, target.deploy, network)
