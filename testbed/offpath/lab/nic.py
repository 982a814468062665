"""Runs scenarios on the model of an on-path NIC. `docs/osmosis.md` has their format."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w

from offpath.lab.experiment import Lab

PROGRAM = "offpath-sim"
NEEDS = (PROGRAM, "clang", "ld.lld")

#: One entry of a summary's `tenants`.
Report = Mapping[str, Any]


class Workload(NamedTuple):
    tenants: Sequence[Mapping[str, Any]]
    #: Each one's tenant and size. They come in this order, at line rate.
    packets: Sequence[tuple[int, int]]

    def as_trace(self) -> str:
        """Tenant N has the address 192.168.0.N."""
        head = len(self.tenants), len(self.packets), max(size for _, size in self.packets)
        last = {tenant: at for at, (tenant, _) in enumerate(self.packets)}
        rows = [
            ("client", f"192.168.0.{tenant}", size, int(last[tenant] == at))
            for at, (tenant, size) in enumerate(self.packets)
        ]
        return "".join(" ".join(map(str, row)) + "\n" for row in [head, *rows])


class Journey(NamedTuple):
    """A row of `offpath sim --packets`."""

    tenant: int
    size: int
    arrived: int
    scheduled: int
    backlog: int
    started: int
    ended: int


class Simulator:
    """It compiles each kernel only once. The parameter `nic`, if any, changes the hardware."""

    def __init__(self, lab: Lab) -> None:
        self._lab = lab
        self._images: dict[str, str] = {}
        self._packets = lab.target.write("packets.csv", "")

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
        scenario["nic"] = {**scenario.get("nic", {}), **self._lab.parameters.get("nic", {})}
        scenario["tenants"] = [
            {"name": it["kernel"], **it, "kernel": self._image(it["kernel"])} for it in tenants
        ]
        file = self._lab.target.write("scenario.toml", tomli_w.dumps(scenario))
        command = [PROGRAM, "run", "--json", f"--packets={self._packets}", file]
        summary = json.loads(self._lab.target.run(command))
        return {report["name"]: report for report in summary["tenants"]}

    def replay(self, repeat: int, workload: Workload, **scenario: Any) -> dict[str, Report]:
        tenants = [
            {"name": str(at), **it, "match": {"destination": f"192.168.0.{at}"}}
            for at, it in enumerate(workload.tenants)
        ]
        trace = self._lab.target.write("packets.trace", workload.as_trace())
        return self.run(repeat, tenants, pcap=trace, **scenario)

    def journeys(self, repeat: int, workload: Workload, nic: Mapping[str, Any]) -> list[Journey]:
        self.replay(repeat, workload, nic=nic)
        return self.last_journeys()

    def last_journeys(self) -> list[Journey]:
        _, *rows = csv.reader(Path(self._packets).read_text().splitlines())
        return [Journey(*map(int, row)) for row in rows]

    def alone(self, repeat: int, kernel: str, size: int, **tenant: Any) -> float:
        """The median cycles for which a packet holds a PU, with nothing else in the NIC."""
        traffic = {"size": size, "packets": 16, "gbps": 0.001}
        report = self.run(repeat, [{"kernel": kernel, "traffic": traffic, **tenant}], window=10**9)
        return float(report[kernel]["service"]["percentiles"][50])
