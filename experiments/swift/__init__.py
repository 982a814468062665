"""Swift: a user-space RDMA control plane that is quick enough for elastic computing."""

PAPER = (
    "Zhang, Tian, Huang, Li, Xu, Shen, Wang and Chen. Swift: Rethinking RDMA Control Plane for "
    "Elastic Computing"
)
LINK = "https://arxiv.org/abs/2501.19051"
