"""A new process that sets up one connection: the workload that Figures 2 and 6 share."""

import statistics
from collections.abc import Sequence

from offpath.lab.verbs import Round
from offpath.results import claims
from offpath.results.claims import Claim
from offpath.results.samples import Samples

#: The critical path, with a short label for each verb.
PATH = {
    "ibv_get_device_list": "List devices",
    "ibv_open_device": "Open device",
    "ibv_alloc_pd": "Allocate PD",
    "ibv_reg_mr": "Register MR",
    "ibv_create_cq": "Create CQ",
    "ibv_create_qp": "Create QP",
    "ibv_modify_qp": "Modify QP",
}
OPEN = "ibv_open_device"

METHOD = """\
`offpath verbs profile` starts one new process after another. Each opens the device, registers \
32 KiB, makes a completion queue and a queue pair, and connects to a peer on the same device. A \
preload library times every verb. Modify QP is the sum of three calls. The RDMA CM calls that \
exchange addresses are left out, as the paper leaves out its handshake.

The paper's time goes to mlx5, which reads /proc/cpuinfo as it opens a device. Soft-RoCE does not. \
On vm the time goes to listing the devices, where libibverbs loads every provider that is \
installed, under emulation and from a 9p share. So times are judged only on a ConnectX NIC."""


def on_mlx5(samples: Samples, claim: Claim) -> Claim:
    return claims.only_on_hardware(samples, "a ConnectX NIC", claim, by="another RDMA device")


def mean_us(rounds: Sequence[Round], verb: str, time: str) -> float:
    return statistics.fmean(it[verb][f"{time}_ns"] for it in rounds) / 1000
