"""The handlers' peer: 1 MiB that they read and write by RDMA, at port 7471."""

from offpath.function import Function
from offpath.function.store import Store

with Store(port=7471, size=1 << 20) as store:
    Function().serve(lambda _request: store.address)
