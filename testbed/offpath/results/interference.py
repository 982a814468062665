"""What else had the CPUs during an experiment, as `result.json` records it."""

from collections.abc import Mapping

#: For each machine, the shares of all its CPU time that `others` and `steal` took.
Interference = Mapping[str, Mapping[str, float]]

#: A result is disturbed if the two together exceed this on any machine.
MOST = 0.05


def describe(machines: Interference) -> str:
    name, worst = max(machines.items(), key=lambda it: sum(it[1].values()))
    where = "" if name == "local" else f" of {name}"
    return (
        f"other processes took {worst['others']:.1%} of the CPU time{where}, "
        f"and a hypervisor {worst['steal']:.1%}"
    )
