"""A worker's host and DPU, for experiments that run programs of their own on both."""

import json
from collections.abc import Sequence

from offpath import installation
from offpath.targets import Place, Target, Unsupported, Vm
from offpath.targets.placed import Placed
from offpath.targets.target import Fidelity

#: For namespaces and their links, beside what hetero-netns uses.
MODULES = ["veth", "crc32c_generic"]
CURES = {
    "vm": "run `offpath setup guest-programs` in a checkout",
    "inventory": "give `--workloads` to `offpath deploy`, or to `offpath image build`",
}


def ip_of(machine: Target) -> str:
    return machine.ip if isinstance(machine, Placed) else "127.0.0.1"


def interface_to(machine: Target, other: Target) -> str:
    """That of `machine` by which it reaches the other."""
    [route] = json.loads(machine.run(["ip", "-json", "route", "get", ip_of(other)]))
    return str(route["dev"])


class Worker:
    """The first of a target. Where it has no DPU, its host takes that part too.

    Make it before anything else runs on the target. With a real DPU, the session is `hardware`.
    """

    def __init__(self, target: Target, has_caller: bool = False, uses_dpu: bool = True) -> None:
        """With `has_caller`, requests come from the second worker, if there is one."""
        self.target, self.model = target, target.dpu_model() if uses_dpu else None
        self.host: Target = Placed(target, Place(0)) if target.workers else target
        self.dpu = Placed(target, Place(0, "dpu")) if self.model else self.host
        is_apart = has_caller and self.model and target.workers > 1
        self.caller = Placed(target, Place(1)) if is_apart else self.host
        if isinstance(target, Vm):
            self._boot(target)
        elif self.model not in {None, "virtual"} and target.fidelity == "software":
            target.fidelity = "hardware"

    def _boot(self, target: Vm) -> None:
        target.remove_windows()
        places = {it.place for it in (self.host, self.dpu, self.caller) if isinstance(it, Placed)}
        listed = (installation.root() / "pkgs/heteropod/modules.conf").read_text().splitlines()
        for guest in [*map(target.cluster.guest, places)]:
            guest.load_modules([*MODULES, *(it for it in listed if not it.startswith("#"))])

    @property
    def fidelity(self) -> Fidelity:
        return self.target.fidelity

    def need(self, machine: Target, programs: Sequence[str]) -> None:
        """An experiment's `needs` are looked for on any machine, and these on that one."""
        script = 'for it; do command -v "$it" >/dev/null || echo "$it"; done'
        if absent := machine.run(["sh", "-c", script, "sh", *programs]).split():
            side = "DPU" if machine is not self.host and machine is self.dpu else "hosts"
            cure = CURES.get(self.target.name, "see `offpath doctor`")
            raise Unsupported(f"it needs {' and '.join(absent)} on the {side}; {cure}")
