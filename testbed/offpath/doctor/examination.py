"""Goes from single machines to pairs and whole apps, for as long as nothing has failed."""

import json
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from offpath import __version__
from offpath.base import ssh
from offpath.doctor import machines, pairs, pools
from offpath.doctor.findings import Finding, trouble
from offpath.provision.deploy import survey
from offpath.targets import Remote
from offpath.targets.inventory.session import machines_for_experiments


class Examination:
    def __init__(self, cluster: type[Remote], tell: Callable[[Finding], None]) -> None:
        self._cluster, self._tell = cluster, tell
        self.findings: list[Finding] = []
        self._facts: dict[str, Any] = {}

    @property
    def has_failed(self) -> bool:
        return any(it.state == "FAILED" for it in self.findings)

    def _note(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self.findings.append(finding)
            self._tell(finding)

    def _reach(self) -> None:
        inventory = self._cluster.inventory
        surveys, failures = ssh.on_each(
            machines_for_experiments(inventory), partial(survey.take, inventory)
        )
        cure = "see that it is up, and that its host has been deployed"
        self._note(trouble(it.name, "login", error, cure) for it, error in failures.items())
        for machine, found in surveys.items():
            if not (found.has("offpathd") and found.has("python")):
                self._note(
                    [trouble(machine.name, "tools", "Offpath is not installed", machines.DEPLOY)]
                )

    def run(self) -> None:
        self._reach()
        if self.has_failed:
            return
        inventory = self._cluster.inventory
        with tempfile.TemporaryDirectory() as logs, self._cluster(Path(logs)) as target:
            session = target.session
            facts = ssh.on_all(
                session.machines, lambda it: machines.gather(inventory, it, session[it])
            )
            for machine, found in facts.items():
                self._facts[machine.name] = found | session.descriptions[machine]
                self._note(machines.judge(inventory, machine, found))
            if not any(
                it.state == "FAILED" and it.check in {"fabric port", "RDMA device"}
                for it in self.findings
            ):
                self._note(pairs.examine(session, facts))
            if not self.has_failed:
                self._note(pools.examine(target, facts))

    def as_json(self) -> str:
        """It holds addresses and versions, and no key."""
        checks = [asdict(it) for it in self.findings]
        report = {"offpath": __version__, "checks": checks, "machines": self._facts}
        return json.dumps(report, indent=2) + "\n"
