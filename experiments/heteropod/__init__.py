"""HeteroPod: unmodified pods split across host and DPU."""

PAPER = (
    "Yang, He, Du, Xia and Chen. HeteroPod: XPU-Accelerated Infrastructure Offloading for "
    "Commodity Cloud-Native Applications"
)
