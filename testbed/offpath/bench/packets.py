"""Lambdas on a DPDK port, and on several cores."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from offpath.bench.result import CLIENTS, Result, beside
from offpath.lab import Lab, load, servers, testpmd, wrk
from offpath.lab import lambdas as lambda_lab
from offpath.results.samples import Samples

MANY_LAMBDAS, LAMBDAS_IN_FLIGHT, LAMBDA_CYCLES, LAMBDA_REPEATS = 1000, 256, 100_000, 8
PIXELS, IMAGES_IN_FLIGHT = 256 * 256, 8
BUSY = """\
#include <offpath_lambda.h>
LAMBDA_IDEMPOTENT;
int busy(EXTRACTED_HEADERS_T *headers, MATCH_DATA_T *data) {
    (void)headers;
    for (volatile int turn = 0; turn < 200000; turn++) {}
    reply_append(data, "ok", 2);
    return RETURN_FORWARD;
}
"""


def cores(lab: Lab) -> Iterator[Result]:
    """A lambda that computes for most of its turn, over UDP. The client shares the two cores."""
    target, seconds = lab.target, lab.parameters["seconds"]
    source = target.write("busy.c", BUSY)
    calls = lambda_lab.write_calls(target, "busy", [lambda_lab.Call(1, "", b"", b"ok")])
    functions = {"busy": {"lambda": source, "match": {"id": 1}}}

    def rate(count: int) -> float:
        with lambda_lab.runtime(target, "runtime", functions, "udp", cores=count) as server:
            return server.load(
                target, calls, in_flight=32, flows=32, seconds=seconds, warm_up=seconds / 4
            ).rps

    samples = Samples({**it, "rps": rate(it["series"])} for it in lab.sweep(series=[1, 2]))
    yield Result(
        name="cores",
        comparison="throughput of a compute-bound lambda on two cores against one",
        unit="/s",
        ours=samples.where(series=2).mean("rps").value,
        peer=samples.where(series=1).mean("rps").value,
        result=samples.ratio("rps", 2, 1),
        at_least=1.7,
    )


def image(lab: Lab) -> Iterator[Result]:
    """Each has one core, and the client the other."""
    target, seconds, peer = lab.target, lab.parameters["seconds"], "the native service"
    lab = replace(lab, parameters={"repeats": min(lab.parameters["repeats"], LAMBDA_REPEATS)})
    calls = lambda_lab.write_calls(target, "grey", [lambda_lab.grey_call(PIXELS, lab.seed)])
    options = {"in_flight": IMAGES_IN_FLIGHT, "seconds": seconds, "warm_up": seconds / 4}
    functions, address = lambda_lab.grey(target), target.reserve_address()
    target.start(
        "native",
        [load.PROGRAM, "lambda-baseline", address, f"--memcached={servers.memcached(target)}"],
        address,
    )

    def rate(series: str) -> float:
        if series == peer:
            return lambda_lab.Server(address, "http").load(target, calls, **options).rps
        port = lambda_lab.memif(target, "runtime")
        with lambda_lab.runtime(target, "runtime", functions, port) as server:
            return server.load(target, calls, **options).rps

    samples = Samples({**it, "rps": rate(it["series"])} for it in lab.sweep(series=["ours", peer]))
    yield beside(samples, peer, "image", at_least=0.8)


def lambdas(lab: Lab) -> Iterator[Result]:
    """Whatever polls is started for its turn alone. A wrong or lost reply fails the run."""
    target, seconds = lab.target, lab.parameters["seconds"]
    lab = replace(lab, parameters={"repeats": min(lab.parameters["repeats"], LAMBDA_REPEATS)})
    functions = list(lambda_lab.web(target, MANY_LAMBDAS, cycles=LAMBDA_CYCLES).items())
    origin, port = servers.nginx_origin(target, "origin"), lambda_lab.memif(target, "runtime")
    frame = lambda_lab.HEADERS + len(lambda_lab.web_calls()[0].request)

    def ours(count: int) -> float:
        calls = lambda_lab.write_calls(target, "calls", lambda_lab.web_calls(count))
        options = {"in_flight": LAMBDAS_IN_FLIGHT, "seconds": seconds, "warm_up": seconds / 4}
        with lambda_lab.runtime(target, "runtime", dict(functions[:count]), port) as server:
            return server.load(target, calls, flood=True, **options).rps

    forwarding, nginx = "testpmd forwarding over memif", "nginx return 200"
    takers: dict[str, Callable[[], float]] = {
        "ours": lambda: ours(1),
        "many": lambda: ours(MANY_LAMBDAS),
        forwarding: lambda: testpmd.forwarding_rate(target, frame, LAMBDAS_IN_FLIGHT, seconds),
        nginx: lambda: wrk.load(target, origin, "/", CLIENTS, seconds, {}, False)["rps"],
    }
    samples = Samples({**it, "rps": takers[it["series"]]()} for it in lab.sweep(series=takers))
    yield beside(samples, forwarding, "lambdas", at_least=0.35)
    yield beside(samples, nginx, "lambdas", at_least=10)
    yield Result(
        name="lambdas",
        comparison=f"throughput of {MANY_LAMBDAS:,} distinct lambdas against one",
        unit="/s",
        ours=samples.where(series="many").mean("rps").value,
        peer=samples.where(series="ours").mean("rps").value,
        result=samples.ratio("rps", "many", "ours"),
        at_least=0.334,
    )
