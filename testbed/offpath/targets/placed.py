"""One machine of a target, for code that is written for a single machine."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from offpath.apps import Manifest
from offpath.base import traces
from offpath.targets.target import Place, Reply, Service, Target


class Placed(Target):
    """Whatever is given no place runs at `place`. It is part of the session of `whole`."""

    name = "placed"
    has_dpu = False

    def __init__(self, whole: Target, place: Place) -> None:
        super().__init__(whole.logs)
        self._whole, self.place = whole, place
        self.fidelity, self.fabric = whole.fidelity, whole.fabric

    def close(self) -> None:
        pass

    @classmethod
    def serve(cls, file: Path, listen: str | None) -> NoReturn:
        raise TypeError("only a whole target serves")

    @classmethod
    def machine(cls) -> dict[str, Any]:
        raise TypeError("only a whole target is described")

    def has(self, program: str) -> bool:
        return bool(self.run(["sh", "-c", 'command -v "$0" || true', program]).strip())

    def reserve_address(self, place: Place | None = None) -> str:
        return self._whole.reserve_address(place or self.place)

    @cached_property
    def ip(self) -> str:
        """On its data port."""
        return self.reserve_address().rpartition(":")[0]

    def write(self, name: str, text: str) -> str:
        return self._whole.write(name, text)

    def put(self, name: str, content: bytes) -> str:
        return self._whole.put(name, content)

    @property
    def own_folder(self) -> str:
        return self._whole.own_folder

    def start(
        self,
        name: str,
        command: Sequence[str],
        listens_on: str | None = None,
        place: Place | None = None,
    ) -> int:
        return self._whole.start(name, command, listens_on, place or self.place)

    def run(
        self,
        command: Sequence[str],
        interrupt_after: float | None = None,
        place: Place | None = None,
    ) -> str:
        return self._whole.run(command, interrupt_after, place or self.place)

    def deploy(self, name: str, manifest: Manifest) -> Service:
        return self._whole.deploy(name, manifest)

    def set_weight(self, name: str, tenant: str, weight: int) -> None:
        self._whole.set_weight(name, tenant, weight)

    def traces(self, name: str) -> list[traces.Trace]:
        return self._whole.traces(name)

    def await_output(self, name: str, pattern: str) -> str:
        return self._whole.await_output(name, pattern)

    def stop(self, name: str) -> None:
        self._whole.stop(name)

    def fetch(self, url: str, headers: Mapping[str, str] = {}, form: str | None = None) -> Reply:
        return self._whole.fetch(url, headers, form)

    def cpu_seconds(self, pids: Sequence[int]) -> float:
        return self._whole.cpu_seconds(pids)
