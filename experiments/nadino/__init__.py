"""NADINO: a DPU-offloaded, RDMA-based serverless data plane."""

PAPER = (
    "Qi, Zhang, Ramakrishnan, Tootaghaj, Soni and Sharma. Not A DPU in Name Only! Unleashing "
    "RDMA-capable DPUs in Multi-Tenant Serverless Clouds with NADINO. EuroSys 2026"
)
LINK = "https://doi.org/10.1145/3767295.3769386"
