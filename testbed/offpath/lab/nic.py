"""Runs scenarios on the model of an on-path NIC. `docs/osmosis.md` has their format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from offpath.lab.experiment import Lab

PROGRAM = "offpath-sim"
NEEDS = (PROGRAM, "clang", "ld.lld")

#: One entry of a summary's `tenants`.
Report = Mapping[str, Any]


class Simulator:
    """It compiles each kernel only once."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._images: dict[str, str] = {}

    def _image(self, kernel: str) -> str:
        if kernel not in self._images:
            self._images[kernel] = self._lab.target.write(f"kernel-{len(self._images)}.image", "")
            self._lab.target.run([PROGRAM, "compile", kernel, self._images[kernel]])
        return self._images[kernel]

    def run(
        self, repeat: int, tenants: Sequence[Mapping[str, Any]], **scenario: Any
    ) -> dict[str, Report]:
        """Each repeat has a seed of its own. Returns the tenants' reports by name."""
        scenario["seed"] = (self._lab.seed * 1000 + repeat) % 2**63
        scenario["tenants"] = [
            {"name": it["kernel"], **it, "kernel": self._image(it["kernel"])} for it in tenants
        ]
        file = self._lab.target.write("scenario.toml", tomli_w.dumps(scenario))
        summary = json.loads(self._lab.target.run([PROGRAM, "run", "--json", file]))
        return {report["name"]: report for report in summary["tenants"]}

    def alone(self, repeat: int, kernel: str, size: int, **tenant: Any) -> float:
        """The mean cycles for which a packet holds a PU, with nothing else in the NIC."""
        traffic = {"size": size, "packets": 16, "gbps": 0.001}
        report = self.run(repeat, [{"kernel": kernel, "traffic": traffic, **tenant}], window=10**9)
        return float(report[kernel]["service"]["mean"])
