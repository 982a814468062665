"""λ-NIC: lambdas that answer from the NIC."""

PAPER = (
    "Choi, Shahbaz, Prabhakar and Rosenblum. λ-NIC: Interactive Serverless Compute on "
    "Programmable SmartNICs. ICDCS 2020"
)
LINK = "https://arxiv.org/abs/1909.11958"
