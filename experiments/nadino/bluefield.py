"""Whether a sample can speak for the paper's BlueFields."""

from offpath.targets import Target
from offpath.targets.target import Fidelity


def fidelity(target: Target) -> Fidelity:
    """The target's, but `hardware` only with engines on real DPUs: real RNICs alone are not."""
    is_real = target.has_dpu and target.fabric == "doca"
    return "software" if target.fidelity == "hardware" and not is_real else target.fidelity
