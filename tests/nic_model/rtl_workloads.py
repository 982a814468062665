"""The workloads of `rtl.csv`. None was used to set a constant of the model."""

from offpath.lab.nic import Workload
from offpath_experiments.osmosis import measures, model, workloads

RR, OSMOSIS = model.REFERENCE, model.osmosis()
WLBVT = RR | {"scheduler": "wlbvt"}


def mix(name, packets, largest):
    whole = workloads.mix(name, 1, packets)
    return Workload(whole.tenants, [(it, min(size, largest)) for it, size in whole.packets])


WORKLOADS = {
    "aggregate 64 B": (workloads.alone("aggregate", 64), RR),
    "aggregate 1 KiB": (workloads.alone("aggregate", 1024), OSMOSIS),
    "reduce 512 B": (workloads.alone("reduce", 512), RR),
    "histogram 256 B": (workloads.alone("histogram", 256), OSMOSIS),
    "filter 256 B": (workloads.alone("filter", 256), OSMOSIS),
    "write 64 B": (workloads.alone("io-write", 64), RR),
    "write 2 KiB": (workloads.alone("io-write", 2048), OSMOSIS),
    "read 512 B": (workloads.alone("io-read", 512), RR),
    "read 1 KiB": (workloads.alone("io-read", 1024), OSMOSIS),
    "spinners rr": (workloads.spinners(128, 200), RR),
    "spinners wlbvt": (workloads.spinners(128, 200), WLBVT),
    "sends whole": (workloads.contention("send", 2048), RR),
    "sends in fragments": (workloads.contention("send", 2048), RR | {"fragmentation": "hardware"}),
    "host writes": (workloads.contention("host-write", 2048), RR),
    "compute mix rr": (mix("compute", 160, 1024), RR),
    "compute mix wlbvt": (mix("compute", 160, 1024), OSMOSIS),
    "io mix rr": (mix("io", 160, 2048), RR),
    "io mix wlbvt": (mix("io", 160, 2048), OSMOSIS),
}


def figures(journeys, tenant):
    """Throughput, and the mean cycles until a kernel's end: from arrival, and from its launch."""
    own = measures.of(tenant, journeys)
    in_all = sum(it.ended - it.arrived for it in own) / len(own)
    return {"mpps": measures.mpps(own), "completion": in_all, "service": measures.completion(own)}
