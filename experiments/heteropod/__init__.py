"""HeteroPod: unmodified pods split across host and DPU."""

PAPER = (
    "Yang, He, Du, Xia and Chen. HeteroPod: XPU-Accelerated Infrastructure Offloading for "
    "Commodity Cloud-Native Applications"
)
LINK = "https://arxiv.org/abs/2503.23952"
